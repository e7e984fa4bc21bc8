"""One Llama-style block with text cross-attention and adaLN-single."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsv_train.models.model_config import ModelConfig
from dsv_train.models.positions import rotate

_TEXT_PROGRAMS = 128  # About one for each of a GPU's multiprocessors.
_LEAST_PART = 1024


def rms_norm(x: Tensor, gain: Tensor | None = None) -> Tensor:
    """Keeps x's dtype whatever autocast and the gain's dtype would make of it."""
    weight = None if gain is None else gain.to(x.dtype)
    return F.rms_norm(x, x.shape[-1:], weight, eps=1e-6).to(x.dtype)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, rms_norm(x), 1 + scale)


def attend_to_text(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """q: [B, S, H, D], as is the result. k, v: [B, L, H, D]. mask: [B, L].

    A GPU shares the backward pass out by clip, head and block of keys, and a caption is about one
    block. So a long clip's queries go in parts, each passing for a clip.
    """
    batch, tokens, heads, _ = q.shape
    parts = max(1, min(_TEXT_PROGRAMS // (batch * heads), tokens // _LEAST_PART))
    mask = None if mask is None else mask[:, None, None]
    if parts > 1:
        q = F.pad(q, (0, 0, 0, 0, 0, -tokens % parts)).unflatten(1, (parts, -1)).flatten(0, 1)
        k, v = (x.repeat_interleave(parts, dim=0) for x in (k, v))
        mask = None if mask is None else mask.repeat_interleave(parts, dim=0)
    mixed = F.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask
    )
    return mixed.transpose(1, 2).unflatten(0, (batch, parts)).flatten(1, 2)[:, :tokens]


class FullAttention(nn.Module):
    """The seam where other attention goes in: q, k, v [B, H, S, D] -> [B, H, S, D]."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v)


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = config.heads
        # Apart, so that the backward pass need not copy three gradients into one tensor.
        self.q = nn.Linear(config.width, config.width, bias=False)
        self.k = nn.Linear(config.width, config.width, bias=False)
        self.v = nn.Linear(config.width, config.width, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)
        self.q_gain = nn.Parameter(torch.empty(config.head_size))
        self.k_gain = nn.Parameter(torch.empty(config.head_size))
        self.attend: nn.Module = FullAttention()

    def forward(self, x: Tensor, rope: Tensor | None) -> Tensor:
        q, k, v = (layer(x).unflatten(2, (self.heads, -1)) for layer in (self.q, self.k, self.v))
        q, k = rms_norm(q, self.q_gain), rms_norm(k, self.k_gain)
        if rope is not None:
            q, k = rotate(q, rope), rotate(k, rope)
        mixed = self.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return self.out(mixed.transpose(1, 2).flatten(2))


class CrossAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.q = nn.Linear(config.width, config.width, bias=False)
        self.kv = nn.Linear(config.width, 2 * config.width, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)
        self.input_gain = nn.Parameter(torch.empty(config.width))
        self.q_gain = nn.Parameter(torch.empty(config.head_size))
        self.k_gain = nn.Parameter(torch.empty(config.head_size))

    def forward(self, x: Tensor, text: Tensor, text_mask: Tensor) -> Tensor:
        q = self.q(rms_norm(x, self.input_gain)).unflatten(2, (self.heads, -1))
        k, v = self.kv(text).unflatten(2, (2, self.heads, -1)).unbind(2)
        q, k = rms_norm(q, self.q_gain), rms_norm(k, self.k_gain)
        return self.out(attend_to_text(q, k, v, text_mask).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = nn.Linear(config.width, config.mlp_size, bias=False)
        self.up = nn.Linear(config.width, config.mlp_size, bias=False)
        self.down = nn.Linear(config.mlp_size, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.self_attention = SelfAttention(config)
        self.cross_attention = CrossAttention(config)
        self.mlp = SwiGLU(config)
        self.modulation_bias = nn.Parameter(torch.empty(6 * config.width))

    def forward(
        self,
        x: Tensor,
        modulation: Tensor,
        text: Tensor,
        text_mask: Tensor,
        rope: Tensor | None,
        position_embedding: Tensor | None,
    ) -> Tensor:
        """x: [B, S, width]. modulation: [B, 1, 6 * width], which all blocks share."""
        own = (modulation + self.modulation_bias).to(x.dtype)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = own.chunk(6, dim=-1)
        if position_embedding is not None:
            x = x + position_embedding
        # Gates start open, since the branches start at zero: both shut would never learn.
        x = torch.addcmul(x, self.self_attention(modulate(x, shift, scale), rope), 1 + gate)
        x = x + self.cross_attention(x, text, text_mask)
        return torch.addcmul(x, self.mlp(modulate(x, mlp_shift, mlp_scale)), 1 + mlp_gate)

"""Calls diffusers' transformer as our trainer calls the DiT."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from dsv_train.models.diffusers_model import TIMESTEPS, DiffusersModel
from dsv_train.models.layout import TokenLayout
from dsv_train.models.model_config import ModelConfig
from dsv_train.models.positions import PairRope
from dsv_train.models.pretrained import Pretrained
from dsv_train.models.wan.processors import Processor, cross_attention, wan_rope


class Wan(DiffusersModel):
    """Predicts the flow's velocity for this rank's tokens.

    Only RoPE tells the transformer where a token is. So it is given those tokens as a clip
    of one row, with their true rotations, and its own `forward` serves any order and any share.
    """

    def __init__(self, config: ModelConfig, pretrained: Pretrained, dtype: torch.dtype) -> None:
        super().__init__(config, pretrained, dtype)
        self.transformer.rope = _GivenRope()
        time_embedder = self.transformer.condition_embedder.time_embedder
        time_embedder.forward = partial(_without_autocast, time_embedder.forward)
        for block in self.transformer.blocks:
            block.attn2.set_processor(cross_attention)
            block.ffn.net[0].gelu = _gelu

    def forward(
        self,
        tokens: Tensor,
        time: Tensor,
        text: Tensor,
        text_mask: Tensor,
        layout: TokenLayout,
        first_frame: Tensor | None = None,
        image_tokens: Tensor | None = None,
    ) -> Tensor:
        """As `DiT.forward`. Text that is all zeros, a dropped caption, becomes the empty prompt.

        time may also be [B, S], with a timestep for each token.
        For image-to-video, first_frame: [B, C, T, H, W], the latents of the whole clip with every
        frame but the first blank; and image_tokens: [B, N, E], that frame as CLIP sees it.
        """
        if self.architecture.takes_first_frame:
            assert first_frame is not None
            tokens = torch.cat([tokens, layout.to_tokens(self._with_mask(first_frame))], dim=2)
        patch = self.config.patch
        row = tokens.unflatten(2, (-1, *patch)).permute(0, 2, 3, 4, 1, 5).flatten(4)
        if self.config.lora_rank and torch.is_grad_enabled():
            # Or the first block, alone in passing no gradient back, would be compiled apart.
            row.requires_grad_()
        self.transformer.rope.table = wan_rope(layout, self.config.head_size)
        # Wan has no text mask. It attends to the zeros too, so their number matters.
        text = self.padded_text(text, text_mask, self.architecture.TEXT_TOKENS)
        velocity = self.transformer(row, TIMESTEPS * time, text, image_tokens).sample
        return velocity.unflatten(4, (-1, patch[2])).permute(0, 4, 1, 2, 3, 5).flatten(2)

    def kept_in_float32(self) -> tuple[list[nn.Module], list[tuple[nn.Module, str]]]:
        """The modules and the single parameters that diffusers keeps in float32, as Wan does."""
        places = [(owner, "scale_shift_table") for owner in (self.transformer, *self.blocks)]
        for block in self.transformer.blocks:
            places += [(block.norm2, name) for name, _ in block.norm2.named_parameters()]
        return [self.transformer.condition_embedder.time_embedder], places

    def set_attention(self, modules: Sequence[nn.Module]) -> None:
        for block, module in zip(self.transformer.blocks, modules, strict=True):
            block.attn1.set_processor(Processor(module))

    def _with_mask(self, first_frame: Tensor) -> Tensor:
        """Ahead of the latents go channels that are 1 where a frame is given."""
        channels = self.architecture["in_channels"] - 2 * self.architecture.latent_channels
        mask = first_frame.new_zeros(len(first_frame), channels, *first_frame.shape[2:])
        mask[:, :, 0] = 1
        return torch.cat([mask, first_frame], dim=1)


def _gelu(x: Tensor) -> Tensor:
    """The tanh approximation. Compiled, it is much cheaper through the sigmoid."""
    if not torch.compiler.is_compiling():
        return nn.functional.gelu(x, approximate="tanh")
    wide = x.float()
    return (wide * (math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)).sigmoid()).to(x.dtype)


def _without_autocast(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return forward(x)


class _GivenRope(nn.Module):
    """Stands in for diffusers' module, which would take the row of tokens for the clip."""

    table: PairRope

    def forward(self, _latents: Tensor) -> PairRope:
        return self.table

"""Wan's attention processors: around an attention module of ours, and for tokens in any order."""

from typing import Any

from torch import Tensor, nn

from dsv_train.models.dit_block import attend_to_text
from dsv_train.models.layout import TokenLayout
from dsv_train.models.positions import PairRope, pair_rope, rotate_pairs

TEXT_TOKENS = 512  # The context ends with this many, after any tokens of an image.


class Processor(nn.Module):
    """A diffusers attention processor. `attend` maps q, k, v [B, H, S, D] to an output."""

    def __init__(self, attend: nn.Module) -> None:
        super().__init__()
        self.attend = attend

    def forward(self, attn: Any, x: Tensor, _text: None, _mask: None, rope: PairRope) -> Tensor:
        q, k, v = attn.to_q(x), attn.to_k(x), attn.to_v(x)
        q, k, v = (y.unflatten(2, (attn.heads, -1)) for y in (attn.norm_q(q), attn.norm_k(k), v))
        # Autocast may have left the norms' results in float32.
        q, k = rotate_pairs(q, rope).to(v.dtype), rotate_pairs(k, rope).to(v.dtype)
        mixed = self.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return attn.to_out[1](attn.to_out[0](mixed.transpose(1, 2).flatten(2)))


def cross_attention(attn: Any, x: Tensor, context: Tensor, _mask: None, _rope: None) -> Tensor:
    """As diffusers' processor, whose backward pass leaves most of a GPU idle on long clips."""
    q = attn.norm_q(attn.to_q(x))

    def attend(k: Tensor, v: Tensor) -> Tensor:
        heads = (y.to(v.dtype).unflatten(2, (attn.heads, -1)) for y in (q, k, v))
        return attend_to_text(*heads).flatten(2)

    image, text = context[:, :-TEXT_TOKENS], context[:, -TEXT_TOKENS:]
    mixed = attend(attn.norm_k(attn.to_k(text)), attn.to_v(text))
    if attn.add_k_proj is not None:
        mixed = mixed + attend(attn.norm_added_k(attn.add_k_proj(image)), attn.add_v_proj(image))
    return attn.to_out[1](attn.to_out[0](mixed))


def wan_rope(layout: TokenLayout, head_size: int) -> PairRope:
    """Wan's rotations of this rank's tokens."""
    spatial = 2 * (head_size // 6)
    return pair_rope(layout, (head_size - 2 * spatial, spatial, spatial), 10_000.0)

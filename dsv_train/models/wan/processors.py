"""Wan's attention processors: around an attention module of ours, and for tokens in any order."""

from typing import Any

import torch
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
        layers = attn.to_q, attn.to_k, attn.to_v
        q, k, v = (layer(x).unflatten(2, (attn.heads, -1)) for layer in layers)
        q, k = _norm_and_rotate(q, attn.norm_q, rope), _norm_and_rotate(k, attn.norm_k, rope)
        mixed = self.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return attn.to_out[1](attn.to_out[0](mixed.transpose(1, 2).flatten(2)))


def _norm_and_rotate(x: Tensor, norm: Any, rope: PairRope) -> Tensor:
    """[B, S, H, D]. The norm is over all heads."""
    if x.is_cuda and torch.compiler.is_compiling():  # Then there is Triton.
        from dsv_train.models.wan.rotated_norm import rotated_norm

        return rotated_norm(x, norm.weight, norm.eps, *rope)
    # Autocast may leave the norm's result in float32.
    return rotate_pairs(norm(x.flatten(2)).view_as(x), rope).to(x.dtype)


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

"""Sparse attention in which each skipped tile enters the softmax as its two summaries.

With s = D^-1/2, a query's logits around a summary have the spread sigma = s sqrt(q^T Sigma q),
where Sigma and C are the `Summaries`' moments. Let beta = min(sigma, knee). A summary that stands
for n keys has

    logit = s q . its key + log n + beta (sigma - beta / 2)
    value = its value + (beta / sigma) s q^T C

For beta = sigma this is the exact expectation over Gaussian keys. A real tile is soon dominated by
its largest term, so the correction stops growing at the knee. The code calls the last term of the
logit the "lift", and that of the value the "tilt".
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dsv_train.kernels import attention
from dsv_train.kernels.backends import load_backend
from dsv_train.kernels.selection import Selection
from dsv_train.kernels.summaries import Summaries, summaries_reference, summarise


@dataclass(frozen=True)
class Skipped:
    """The tiles that a selection leaves out, and what stands in for them."""

    summaries: Summaries
    selection: Selection  # Its tiles are numbered as the summaries are.
    knees: Tensor  # float32 [H]


def attend_selected(
    q: Tensor, k: Tensor, v: Tensor, selection: Selection, knees: Tensor | None
) -> Tensor:
    """Summarise the whole clip's k and v, and attend. Without knees, skipped tiles are dropped."""
    if knees is None:
        return attention.sparse_attention(q, k, v, selection)
    skipped = Skipped(summarise(k, v, selection.tile_size), selection, knees)
    return summarised_attention(q, k, v, selection, skipped)


def summarised_attention(
    q: Tensor, k: Tensor, v: Tensor, selection: Selection, skipped: Skipped
) -> Tensor:
    """As `sparse_attention`, with the skipped tiles' summaries in the same softmax.

    k and v may hold only the selected tiles, as they do under sequence parallelism, and text
    after them. `selection` numbers the tiles within k and v, and `skipped.selection` within the
    whole clip's video.
    """
    attention.check_inputs(q, k, v, selection)
    summaries = skipped.summaries
    out, _, _ = _forward(
        q,
        k,
        v,
        summaries.means,
        summaries.moments,
        skipped.knees,
        selection.tiles,
        selection.counts,
        selection.ends,
        skipped.selection.tiles,
        skipped.selection.counts,
        selection.group_size,
        selection.tile_size,
        summaries.num_keys,
    )
    return out


def summarised_attention_reference(
    q: Tensor, k: Tensor, v: Tensor, selection: Selection, knees: Tensor
) -> Tensor:
    """The same function, summaries included, through the full score matrix and autograd."""
    scale, size = q.shape[3] ** -0.5, selection.tile_size
    means, moments, log_lengths = summaries_reference(k, v, size)
    (mean_keys, mean_values), (with_keys, with_values) = means.chunk(2, 3), moments.chunk(2, 3)
    # The floor keeps the square root's gradient finite for constant keys.
    spread = scale * (q @ with_keys * q).sum(3, keepdim=True).clamp(min=1e-30).sqrt()
    beta = spread.minimum(knees.to(q.dtype)[:, None, None])
    tilt = beta / spread * scale * q @ with_values

    kept = selection.token_mask(q.shape[2], k.shape[2])
    exact = (scale * q @ k.mT).masked_fill(~kept, -torch.inf)
    summarised = scale * q @ mean_keys.mT + log_lengths + beta * (spread - beta / 2)
    summarised = summarised.masked_fill(kept[..., ::size].repeat_interleave(2, 3), -torch.inf)
    weights = torch.cat([exact, summarised], dim=3).softmax(3)
    on_keys, on_summaries = weights[..., : k.shape[2]], weights[..., k.shape[2] :]
    return on_keys @ v + on_summaries @ mean_values + on_summaries.sum(3, keepdim=True) * tilt


def _backend(q: Tensor) -> ModuleType:
    return load_backend(q.device, cpu="summarising.skipped_cpu", cuda="summarising.skipped_triton")


def _empty_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse = attention.empty_outputs(q)
    return out, lse, lse.new_empty(*q.shape[:2], 2, q.shape[2])


def _empty_grads(
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    stats: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    means: Tensor,
    moments: Tensor,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    dq, dk, dv = map(attention.empty_token_major, (q, k, v))
    return dq, dk, dv, means.new_empty(means.shape), moments.new_empty(moments.shape)


@torch.library.custom_op("dsv_train::summarised_attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    means: Tensor,
    moments: Tensor,
    knees: Tensor,
    tiles: Tensor,
    counts: Tensor,
    ends: Tensor | None,
    clip_tiles: Tensor,
    clip_counts: Tensor,
    group_size: int,
    tile_size: int,
    num_keys: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns each query's log-sum-exp, and its spread and skipped share [B, H, 2, S]."""
    out, lse, stats = _empty_outputs(q)
    if q.numel():
        summaries = Summaries(means.contiguous(), moments.contiguous(), num_keys)
        in_clip = Selection(clip_tiles, clip_counts, group_size, tile_size)
        selection = Selection(tiles, counts, group_size, tile_size, ends)
        skipped = Skipped(summaries, in_clip, knees.contiguous())
        with torch.cuda.device_of(q), torch.autocast(q.device.type, enabled=False):
            _backend(q).forward((q, k, v), selection, skipped, (out, lse, stats))
    return out, lse, stats


@torch.library.custom_op("dsv_train::summarised_attention_backward", mutates_args=())
def _backward(
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    stats: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    means: Tensor,
    moments: Tensor,
    knees: Tensor,
    tiles: Tensor,
    counts: Tensor,
    ends: Tensor | None,
    clip_tiles: Tensor,
    clip_counts: Tensor,
    group_size: int,
    tile_size: int,
    num_keys: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    grads = _empty_grads(grad_out, out, lse, stats, q, k, v, means, moments)
    if not q.numel():
        for grad in grads:
            grad.zero_()
        return grads
    summaries = Summaries(means.contiguous(), moments.contiguous(), num_keys)
    in_clip = Selection(clip_tiles, clip_counts, group_size, tile_size)
    skipped = Skipped(summaries, in_clip, knees.contiguous())
    selection = Selection(tiles, counts, group_size, tile_size, ends)
    with torch.cuda.device_of(q), torch.autocast(q.device.type, enabled=False):
        outputs = out, lse.contiguous(), stats.contiguous()
        _backend(q).backward(grad_out, (q, k, v), selection, skipped, outputs, grads)
    return grads


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.sizes = inputs[-3:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output, *inputs[:-3])


def _differentiate(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad_out, *ctx.saved_tensors, *ctx.sizes), *[None] * 9


_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_grads)
_forward.register_autograd(_differentiate, setup_context=_save_for_backward)

# For a selective checkpointing policy, which can keep this operator's outputs.
SUMMARISED_OP = torch.ops.dsv_train.summarised_attention.default

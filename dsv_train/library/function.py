"""Sparse attention as a function, with nothing to train."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from dsv_train.attention.joint import Outputs, Text, select_and_attend
from dsv_train.attention.selectors import PredictedSelector
from dsv_train.errors import UserError
from dsv_train.kernels import attention as kernels
from dsv_train.kernels.selection import Selection, count_runs
from dsv_train.library.arguments import check_density, checked_inputs, checked_sequence
from dsv_train.library.token_order import attend_in_order
from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.sparsity.budgets import USUAL_KNEE, tile_count
from dsv_train.sparsity.groups import Geometry

# The sizes of a mask's entries are part of the public interface.
GROUP_SIZE, TILE_SIZE = 128, 64
CONFIG = AttentionConfig()


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    density: float | None = None,
    grid: Sequence[int] | None = None,
    video_start: int = 0,
    key_mask: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Self-attention in which each run of 128 queries computes only some runs of 64 keys.

    q, k, v and the result: [batch, heads, tokens, head size]. Give `density` or `mask`.
    density: the share of the keys to compute exactly: a run's own, the nearest on the grid, then
        those that it attends to most. Each other run of keys enters the softmax as summaries.
    grid: with `density`, the tokens along time, height and width, if they are in row-major order.
        Runs are then compact in the clip, which keeps more of the attention.
    video_start: where the video's tokens begin. Those before it, and those after the grid's last,
        are text: every query attends to them exactly, and they attend to every key.
    key_mask: bool [batch, tokens], false for padded text. The result is zero there.
    mask: bool, broadcastable to [batch, heads, ceil(tokens / 128), ceil(tokens / 64)]. The result
        is exact masked attention, with no summaries.
    """
    q, k, v = checked_inputs(q, k, v)
    if mask is not None and density is None and grid is None:
        if video_start or key_mask is not None:
            raise UserError("video_start and key_mask go with density. Give a mask alone.")
        return kernels.sparse_attention(q, k, v, _from_mask(mask, q))
    if mask is not None or density is None:
        raise UserError("Give either density, with or without a grid, or else a mask alone.")
    check_density(density)
    sequence = checked_sequence(q, grid, video_start, key_mask, CONFIG)
    return attend_in_order(partial(attend_at_density, density), q, k, v, *sequence)


def attend_at_density(
    density: float, q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, text: Text | None
) -> Outputs:
    """DSV without a predictor: the probes score the full keys, and all heads have one budget."""
    count = tile_count(CONFIG, density, q.shape[2])
    counts = q.new_full(q.shape[1:2], count, dtype=torch.int32)
    knees = q.new_full(q.shape[1:2], USUAL_KNEE, dtype=torch.float32)
    selector = PredictedSelector(CONFIG, None, counts, count, knees, geometry)
    return select_and_attend(q, k, v, selector, text)


def _from_mask(mask: Tensor, q: Tensor) -> Selection:
    shape = (*q.shape[:2], count_runs(q.shape[2], GROUP_SIZE), count_runs(q.shape[2], TILE_SIZE))
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.dtype != torch.bool or mask.ndim > 4 or any(n not in (1, full) for n, full in pairs):
        raise UserError(
            f"The mask is {mask.dtype} of shape {tuple(mask.shape)}. For {q.shape[2]} tokens, pass "
            f"a bool tensor that broadcasts to {shape}, an entry for each 128 queries and 64 keys."
        )
    mask = mask.to(q.device).expand(*mask.shape[:-2], *shape[2:])
    counts = mask.sum(-1, dtype=torch.int32)
    fewest, most = torch.stack(counts.aminmax()).tolist()
    if not fewest:
        raise UserError("A row of the mask keeps no keys. Set at least one entry in each.")
    tiles = mask.byte().argsort(dim=-1, descending=True, stable=True)[..., :most].int()
    return Selection(
        tiles.expand(*shape[:3], most), counts.expand(shape[:3]), GROUP_SIZE, TILE_SIZE
    )

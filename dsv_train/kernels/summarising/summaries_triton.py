"""Tile summaries on a GPU. The kernels take the D x D matrices a strip at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv_train.kernels import settings
from dsv_train.kernels.attention_triton import aligned, check_supported
from dsv_train.kernels.row_access import (
    block_for,
    head_rows,
    load_strip,
    matrix_dot,
    store_strip,
    view,
)
from dsv_train.kernels.selection import count_runs
from dsv_train.kernels.summaries import Summaries
from dsv_train.kernels.summarising.split_triton import split_tiles

_PROGRAMS = 264  # Two for each of an H100's multiprocessors.
_ROWS, _BACKWARD_COLUMNS = 64, 128
_SIZES = ["heads", "length"]


def strip_for(x: Tensor) -> int:
    """The channels of a D x D matrix that a kernel holds at a time."""
    light = x.dtype == torch.bfloat16 and x.shape[3] <= 128
    return min(64 if light else 32, block_for(x.shape[3]))


def _is_one_strip(x: Tensor, tile_size: int) -> bool:
    """Hopper's shared memory holds a whole matrix for heads of 128, which then are read once."""
    fits = x.dtype == torch.bfloat16 and block_for(x.shape[3]) == 128 and tile_size % _ROWS == 0
    return fits and settings.is_hopper(x.device)


def _stages(x: Tensor) -> int:
    """A second stage of float32 blocks would not fit a small GPU's shared memory."""
    return 1 if x.dtype == torch.float32 else 2


def count_splits(programs: int, steps: int) -> int:
    """Into how many parts to cut each program's loop, so that there are enough to fill a GPU."""
    return max(1, min(steps, _PROGRAMS // programs))


def forward(k: Tensor, v: Tensor, tile_size: int, summaries: Summaries, sides: Tensor) -> None:
    """Fill `summaries` and `sides`."""
    check_supported(k)
    k, v, means = aligned(k), aligned(v), summaries.means
    split_tiles(k, v, tile_size, means, sides)
    sum_products(k, v, sides, summaries.moments, 1 / summaries.num_keys, means, tile_size)


def sum_products(
    x: Tensor,
    y: Tensor,
    weights: Tensor,
    into: Tensor,
    factor: float = 1.0,
    means: Tensor | None = None,
    tile_size: int = _ROWS,
) -> None:
    """Fill `into` [B, H, D, 2 D] with factor * x^T [x y].

    weights: [B, H, 2, S], which scale the rows of the two right operands.
    means: if given, each row of x and y is centred on its tile's mean first. `weights` are then the
        keys' sides [B, H, S], and the left operand also loses what they explain.
    """
    batch, heads, length, size = x.shape
    strip, stages = (128, 3) if _is_one_strip(x, tile_size) else (strip_for(x), _stages(x))
    strips, rows = count_runs(size, strip), min(_ROWS, max(32, strip))
    splits = count_splits(batch * heads * strips, count_runs(length, rows))
    parts = x.new_empty(splits, *into.shape, dtype=torch.float32)
    _products_kernel[(batch * heads, strips, splits)](
        *map(view, (x, y)),
        None if means is None else view(means),
        weights,
        parts,
        factor,
        heads,
        length,
        TILE=tile_size,
        HEAD=size,
        BLOCK_HEAD=block_for(size),
        STRIP=strip,
        ROWS=rows,
        num_warps=8 if size > 64 else 4,
        num_stages=stages,
    )
    into.copy_(parts.sum(0))


def backward(
    k: Tensor,
    v: Tensor,
    tile_size: int,
    split: tuple[Tensor, Tensor],
    grads: Summaries,
    dk: Tensor,
    dv: Tensor,
) -> None:
    """Fill `dk` and `dv`. split: the forward pass's means and sides."""
    k, v, (means, sides) = aligned(k), aligned(v), split
    batch, heads, length, size = k.shape
    whole, columns = _is_one_strip(k, tile_size), min(_BACKWARD_COLUMNS, block_for(size))
    blocks = batch * heads * count_runs(length, _ROWS) * count_runs(size, columns)
    _backward_kernel[(blocks,)](
        *map(view, (k, v, means, grads.means, grads.moments, dk, dv)),
        sides,
        1 / grads.num_keys,
        heads,
        length,
        TILE=tile_size,
        HEAD=size,
        STRIP=128 if whole else min(32, strip_for(k)),
        COLUMNS=columns,
        ROWS=_ROWS,
        num_warps=4,
        num_stages=1 if whole else _stages(k),
    )


@triton.jit
def _mix_pair(
    mean_rows: tl.tuple,
    first: tl.tensor,
    column: tl.tensor,
    VALUES: tl.constexpr,
    TILE: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    sides: tl.tensor,
) -> tl.tensor:
    """For each row, the sum of its tile's two summaries, plus its side times their difference."""
    pair_rows = (mean_rows[0] + VALUES * HEAD, mean_rows[1], mean_rows[2])
    # Rows that all lie in one tile need its summaries only once.
    pairs = (first + tl.arange(0, 1 if TILE % ROWS == 0 else ROWS)) // TILE * 2
    plus = load_strip(pair_rows, pairs, column, HEAD, COLUMNS).to(tl.float32)
    minus = load_strip(pair_rows, pairs + 1, column, HEAD, COLUMNS).to(tl.float32)
    mixed = plus + minus
    if sides is not None:
        mixed = mixed + sides[:, None] * (plus - minus)
    return mixed


@triton.jit
def _load_centred(
    rows: tl.tuple,
    mean_rows: tl.tuple,
    first: tl.tensor,
    column: tl.tensor,
    VALUES: tl.constexpr,
    TILE: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    sides: tl.tensor = None,
) -> tl.tensor:
    """A strip of keys or values, less their tiles' means and any share of their offsets.

    Padding is zeros.
    """
    tokens = first + tl.arange(0, ROWS)
    x = load_strip(rows, tokens, column, HEAD, COLUMNS).to(tl.float32)
    x -= _mix_pair(mean_rows, first, column, VALUES, TILE, HEAD, ROWS, COLUMNS, sides) / 2
    return tl.where((tokens < rows[2])[:, None], x, 0.0)


@triton.jit(do_not_specialize=_SIZES)
def _products_kernel(
    x_view: tl.tuple,
    y_view: tl.tuple,
    means_view: tl.tuple,
    weights_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    factor: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
    STRIP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    head, column, split = tl.program_id(0), tl.program_id(1) * STRIP, tl.program_id(2)
    x_rows, y_rows = head_rows(x_view, head, heads, length), head_rows(y_view, head, heads, length)
    DTYPE: tl.constexpr = x_view[0].dtype.element_ty
    with_x = tl.zeros([BLOCK_HEAD, STRIP], tl.float32)
    with_y = tl.zeros([BLOCK_HEAD, STRIP], tl.float32)
    for first in range(split * ROWS, length, tl.num_programs(2) * ROWS):
        tokens = first + tl.arange(0, ROWS)
        if means_view is not None:
            means = head_rows(means_view, head, heads, 2 * tl.cdiv(length, TILE))
            places = weights_ptr + head.to(tl.int64) * length + tokens
            sides = tl.load(places, mask=tokens < length, other=0.0)
            left = _load_centred(x_rows, means, first, 0, 0, TILE, HEAD, ROWS, BLOCK_HEAD, sides)
            x = _load_centred(x_rows, means, first, column, 0, TILE, HEAD, ROWS, STRIP)
            y = _load_centred(y_rows, means, first, column, 1, TILE, HEAD, ROWS, STRIP)
        else:
            places = weights_ptr + head.to(tl.int64) * 2 * length + tokens
            x_weights = tl.load(places, mask=tokens < length, other=0.0)
            y_weights = tl.load(places + length, mask=tokens < length, other=0.0)
            left = load_strip(x_rows, tokens, 0, HEAD, BLOCK_HEAD)
            x = load_strip(x_rows, tokens, column, HEAD, STRIP) * x_weights[:, None]
            y = load_strip(y_rows, tokens, column, HEAD, STRIP) * y_weights[:, None]
        with_x = matrix_dot(left.T, x, with_x, DTYPE)
        with_y = matrix_dot(left.T, y, with_y, DTYPE)
    parts_ptr += (split * tl.num_programs(0) + head).to(tl.int64) * HEAD * 2 * HEAD
    channels = tl.arange(0, BLOCK_HEAD)
    store_strip((parts_ptr, 2 * HEAD, HEAD), channels, column, with_x * factor, HEAD)
    store_strip((parts_ptr + HEAD, 2 * HEAD, HEAD), channels, column, with_y * factor, HEAD)


@triton.jit(do_not_specialize=_SIZES)
def _backward_kernel(
    k_view: tl.tuple,
    v_view: tl.tuple,
    means_view: tl.tuple,
    grad_means_view: tl.tuple,
    grad_moments_view: tl.tuple,
    dk_view: tl.tuple,
    dv_view: tl.tuple,
    sides_ptr: tl.tensor,
    factor: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
    HEAD: tl.constexpr,
    STRIP: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (HEAD + COLUMNS - 1) // COLUMNS
    DTYPE: tl.constexpr = k_view[0].dtype.element_ty
    block, column = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * COLUMNS
    head, first = block // tl.cdiv(length, ROWS), block % tl.cdiv(length, ROWS) * ROWS
    k_rows, v_rows = head_rows(k_view, head, heads, length), head_rows(v_view, head, heads, length)
    means = head_rows(means_view, head, heads, 2 * tl.cdiv(length, TILE))
    with_keys = head_rows(grad_moments_view, head, heads, HEAD)
    with_values = (with_keys[0] + HEAD, with_keys[1], HEAD)
    ours, tokens = column + tl.arange(0, COLUMNS), first + tl.arange(0, ROWS)
    sides = tl.load(sides_ptr + head.to(tl.int64) * length + tokens, tokens < length, other=0.0)

    dk = tl.zeros([ROWS, COLUMNS], tl.float32)
    dv = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, HEAD, STRIP):
        theirs = start + tl.arange(0, STRIP)
        k = _load_centred(k_rows, means, first, start, 0, TILE, HEAD, ROWS, STRIP, sides)
        v = _load_centred(v_rows, means, first, start, 1, TILE, HEAD, ROWS, STRIP, sides)
        dk = matrix_dot(k, load_strip(with_keys, theirs, column, HEAD, COLUMNS), dk, DTYPE)
        dk = matrix_dot(k, load_strip(with_keys, ours, start, HEAD, STRIP).T, dk, DTYPE)
        dk = matrix_dot(v, load_strip(with_values, ours, start, HEAD, STRIP).T, dk, DTYPE)
        dv = matrix_dot(k, load_strip(with_values, theirs, column, HEAD, COLUMNS), dv, DTYPE)

    grad_means = head_rows(grad_means_view, head, heads, means[2])
    shares = 1 / tl.maximum(tl.minimum(TILE, length - tokens // TILE * TILE), 1)[:, None]
    for VALUES in tl.static_range(2):
        direct = _mix_pair(grad_means, first, column, VALUES, TILE, HEAD, ROWS, COLUMNS, sides)
        rows = head_rows(dv_view if VALUES else dk_view, head, heads, length)
        store_strip(rows, tokens, column, (dv if VALUES else dk) * factor + direct * shares, HEAD)

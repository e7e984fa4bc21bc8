"""Each tile's two summaries on a GPU, one tile to a program. summaries.py has the formula."""

import math

import triton
import triton.language as tl
from torch import Tensor

from dsv_train.kernels.row_access import block_for, head_rows, load_strip, view
from dsv_train.kernels.selection import count_runs
from dsv_train.kernels.summaries import ITERATIONS, SHARPNESS

_SHARPNESS, _FULL_SIDE = tl.constexpr(SHARPNESS), tl.constexpr(math.tanh(SHARPNESS))
_ITERATIONS = tl.constexpr(ITERATIONS)
_ELEMENTS = 4096  # For each warp. Fewer warps wait less.


def split_tiles(k: Tensor, v: Tensor, tile_size: int, means: Tensor, sides: Tensor) -> None:
    """Fill `means`, and `sides` [B, H, S]."""
    batch, heads, length, size = k.shape
    rows, columns = block_for(tile_size), block_for(size)
    _split_kernel[(batch * heads * count_runs(length, tile_size),)](
        *(view(k), view(v), view(means), sides, heads, length),
        TILE=tile_size,
        HEAD=size,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=min(16, max(1, rows * columns // _ELEMENTS)),
    )


@triton.jit
def _row_pointers(rows: tl.tuple, row: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return rows[0] + row.to(tl.int64) * rows[1] + tl.arange(0, COLUMNS)


@triton.jit
def _centre(
    rows: tl.tuple, tokens: tl.tensor, first: tl.tensor, HEAD: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    """The tile's mean, its centred rows, and the first of those. Equal rows give exact zeros."""
    inside, in_head = (tokens < rows[2])[:, None], tl.arange(0, COLUMNS) < HEAD
    origin = tl.load(_row_pointers(rows, first, COLUMNS), mask=in_head, other=0.0).to(tl.float32)
    x = tl.where(inside, load_strip(rows, tokens, 0, HEAD, COLUMNS) - origin[None, :], 0.0)
    shift = tl.sum(x, 0) / (rows[2] - first)
    return origin + shift, tl.where(inside, x - shift[None, :], 0.0), -shift


@triton.jit
def _find_sides(keys: tl.tensor, first_key: tl.tensor, count: tl.tensor) -> tl.tensor:
    z = tl.sum(keys * first_key[None, :], 1)
    for _ in tl.static_range(_ITERATIONS):
        z /= tl.maximum(tl.max(tl.abs(z), 0), 1e-30)
        z = tl.sum(keys * tl.sum(keys * z[:, None], 0)[None, :], 1)
    z *= tl.rsqrt(tl.sum(z * z, 0) / count + 1e-30)
    sides = (2 * tl.sigmoid(z * 2 * _SHARPNESS) - 1) / _FULL_SIDE
    return sides - tl.sum(sides, 0) / count


@triton.jit(do_not_specialize=["heads", "length"])
def _split_kernel(
    k_view: tl.tuple,
    v_view: tl.tuple,
    means_view: tl.tuple,
    sides_ptr: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    num_tiles = tl.cdiv(length, TILE)
    head, tile = tl.program_id(0) // num_tiles, tl.program_id(0) % num_tiles
    tokens, end = tile * TILE + tl.arange(0, ROWS), tl.minimum((tile + 1) * TILE, length)
    count, inside = end - tile * TILE, tl.arange(0, COLUMNS) < HEAD
    means_rows = head_rows(means_view, head, heads, 0)
    for VALUES in tl.static_range(2):
        rows = head_rows(v_view if VALUES else k_view, head, heads, end)
        mean, x, first = _centre(rows, tokens, tile * TILE, HEAD, COLUMNS)
        if not VALUES:
            sides = _find_sides(x, first, count)
            tl.store(sides_ptr + head.to(tl.int64) * length + tokens, sides, mask=tokens < end)
        offset = tl.sum(x * sides[:, None], 0) / count
        places = _row_pointers(means_rows, 2 * tile, COLUMNS) + VALUES * HEAD
        tl.store(places, mean + offset, mask=inside)
        tl.store(places + means_rows[1], mean - offset, mask=inside)

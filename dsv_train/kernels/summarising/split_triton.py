"""Each tile's two summaries on a GPU, one tile to a program. summaries.py has the formula."""

import math

import triton
import triton.language as tl
from torch import Tensor

from dsv_train.kernels.row_access import block_for, head_rows, load_strip, store_rows, view
from dsv_train.kernels.selection import count_runs
from dsv_train.kernels.summaries import SHARPNESS

_SHARPNESS, _FULL_SIDE = tl.constexpr(SHARPNESS), tl.constexpr(math.tanh(SHARPNESS))
_FORWARD_ELEMENTS, _BACKWARD_ELEMENTS = 4096, 2048  # For each warp. Fewer warps wait less.


def split_tiles(k: Tensor, v: Tensor, tile_size: int, means: Tensor, sides: Tensor) -> None:
    """Fill `means`, and `sides` [B, H, S]."""
    _launch(_split_kernel, (view(k), view(v), view(means), sides), k, tile_size, _FORWARD_ELEMENTS)


def add_split_grads(
    k: Tensor, v: Tensor, tile_size: int, d_means: Tensor, dk: Tensor, dv: Tensor
) -> None:
    """dk, dv: the gradients through each tile's whole covariance, which are completed in place."""
    _launch(
        _split_grads_kernel,
        tuple(map(view, (k, v, d_means, dk, dv))),
        k,
        tile_size,
        _BACKWARD_ELEMENTS,
    )


def _launch(
    kernel: triton.JITFunction,
    tensors: tuple[object, ...],
    k: Tensor,
    tile_size: int,
    per_warp: int,
) -> None:
    batch, heads, length, size = k.shape
    rows, columns = block_for(tile_size), block_for(size)
    kernel[(batch * heads * count_runs(length, tile_size),)](
        *tensors,
        heads,
        length,
        TILE=tile_size,
        HEAD=size,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=min(16, max(1, rows * columns // per_warp)),
    )


@triton.jit
def _find_tile(length: tl.tensor, TILE: tl.constexpr, ROWS: tl.constexpr) -> tuple:
    """This program's head, the number of its tile, that tile's tokens, and where they end."""
    num_tiles = tl.cdiv(length, TILE)
    head, tile = tl.program_id(0) // num_tiles, tl.program_id(0) % num_tiles
    return head, tile, tile * TILE + tl.arange(0, ROWS), tl.minimum((tile + 1) * TILE, length)


@triton.jit
def _row_pointers(rows: tl.tuple, row: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return rows[0] + row.to(tl.int64) * rows[1] + tl.arange(0, COLUMNS)


@triton.jit
def _load_row(
    rows: tl.tuple, row: tl.tensor, HEAD: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    inside = tl.arange(0, COLUMNS) < HEAD
    return tl.load(_row_pointers(rows, row, COLUMNS), mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _centre(
    rows: tl.tuple, tokens: tl.tensor, first: tl.tensor, HEAD: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    """The tile's mean, its centred rows, and the first of those. Equal rows give exact zeros."""
    inside = (tokens < rows[2])[:, None]
    origin = _load_row(rows, first, HEAD, COLUMNS)
    x = tl.where(inside, load_strip(rows, tokens, 0, HEAD, COLUMNS) - origin[None, :], 0.0)
    shift = tl.sum(x, 0) / (rows[2] - first)
    return origin + shift, tl.where(inside, x - shift[None, :], 0.0), -shift


@triton.jit
def _find_sides(keys: tl.tensor, first_key: tl.tensor, count: tl.tensor) -> tuple:
    """The sides, then the steps towards them, named as in summaries_cpu.py."""
    start = tl.sum(keys * first_key[None, :], 1)
    largest = tl.max(tl.abs(start), 0)
    start_scale = tl.where(largest > 1e-30, 1 / tl.maximum(largest, 1e-30), 0.0)
    start *= start_scale
    direction = tl.sum(keys * start[:, None], 0)
    z = tl.sum(keys * direction[None, :], 1)
    scale = tl.rsqrt(tl.sum(z * z, 0) / count + 1e-30)
    sides = (2 * tl.sigmoid(z * scale * 2 * _SHARPNESS) - 1) / _FULL_SIDE
    return sides, start_scale, start, direction, scale, scale * z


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
    head, tile, tokens, end = _find_tile(length, TILE, ROWS)
    count, inside = end - tile * TILE, tl.arange(0, COLUMNS) < HEAD
    means_rows = head_rows(means_view, head, heads, 0)
    for VALUES in tl.static_range(2):
        rows = head_rows(v_view if VALUES else k_view, head, heads, end)
        mean, x, first = _centre(rows, tokens, tile * TILE, HEAD, COLUMNS)
        if not VALUES:
            sides = _find_sides(x, first, count)[0]
            tl.store(sides_ptr + head.to(tl.int64) * length + tokens, sides, mask=tokens < end)
        offset = tl.sum(x * sides[:, None], 0) / count
        places = _row_pointers(means_rows, 2 * tile, COLUMNS) + VALUES * HEAD
        tl.store(places, mean + offset, mask=inside)
        tl.store(places + means_rows[1], mean - offset, mask=inside)


@triton.jit
def _through_summaries(
    grad: tl.tensor,
    sides: tl.tensor,
    pair_rows: tl.tuple,
    tile: tl.tensor,
    count: tl.tensor,
    HEAD: tl.constexpr,
) -> tuple:
    """For keys or values: each row's share of the gradients of the tile's offset and mean."""
    first = _load_row(pair_rows, 2 * tile, HEAD, grad.shape[1])
    second = _load_row(pair_rows, 2 * tile + 1, HEAD, grad.shape[1])
    # The moments lose the offset's share, whose gradient is the same linear map of the offset.
    d_offset = (first - second - tl.sum(grad * sides[:, None], 0)) / count
    return d_offset[None, :], ((first + second - tl.sum(sides, 0) * d_offset) / count)[None, :]


@triton.jit(do_not_specialize=["heads", "length"])
def _split_grads_kernel(
    k_view: tl.tuple,
    v_view: tl.tuple,
    d_means_view: tl.tuple,
    dk_view: tl.tuple,
    dv_view: tl.tuple,
    heads: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, tile, tokens, end = _find_tile(length, TILE, ROWS)
    first, count = tile * TILE, end - tile * TILE
    dk_rows, dv_rows = head_rows(dk_view, head, heads, end), head_rows(dv_view, head, heads, end)
    key_pairs = head_rows(d_means_view, head, heads, 0)
    value_pairs = (key_pairs[0] + HEAD, key_pairs[1])
    _, keys, first_key = _centre(head_rows(k_view, head, heads, end), tokens, first, HEAD, COLUMNS)
    sides, start_scale, start, direction, scale, along = _find_sides(keys, first_key, count)

    # Sums over rows are slow, so centring's gradient leaves out those that are zero.
    dv = load_strip(dv_rows, tokens, 0, HEAD, COLUMNS).to(tl.float32)
    d_offset, d_mean = _through_summaries(dv, sides, value_pairs, tile, count, HEAD)
    store_rows(dv_rows, tokens, dv + sides[:, None] * d_offset + d_mean, HEAD)
    values = load_strip(head_rows(v_view, head, heads, end), tokens, 0, HEAD, COLUMNS)
    d_sides = tl.sum(values * d_offset, 1)
    d_sides = tl.where(tokens < end, d_sides - tl.sum(d_sides, 0) / count, 0.0)

    dk = load_strip(dk_rows, tokens, 0, HEAD, COLUMNS)
    d_offset, d_mean = _through_summaries(dk, sides, key_pairs, tile, count, HEAD)
    d_sides += tl.sum(keys * d_offset, 1)
    d_along = d_sides * _SHARPNESS * -(sides * sides * _FULL_SIDE - 1 / _FULL_SIDE)
    d_z = scale * (d_along - along * (tl.sum(along * d_along, 0) / count))
    d_direction = tl.sum(keys * d_z[:, None], 0)
    d_start = start_scale * tl.sum(keys * d_direction[None, :], 1)
    d_first = tl.sum(keys * d_start[:, None], 0)
    dk += sides[:, None] * d_offset + d_mean
    dk += (d_z - tl.sum(d_z, 0) / count)[:, None] * direction[None, :]
    dk += start[:, None] * d_direction[None, :] + d_start[:, None] * first_key[None, :]
    dk += (tl.where(tokens == first, 1.0, 0.0) - 1 / count)[:, None] * d_first[None, :]
    store_rows(dk_rows, tokens, dk, HEAD)

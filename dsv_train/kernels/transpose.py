"""Turns a selection round, into the groups that keep each tile, without waiting for the host."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv_train.kernels.selection import Selection, count_runs

_WINDOW = tl.constexpr(528)  # Neighbouring tiles: twice as many as an H100 works on at a time.


@dataclass(frozen=True)
class Readers:
    """Tile t of the flattened [B, H, T] is read by groups[starts[t] : starts[t] + counts[t]]."""

    groups: Tensor  # int32, ascending for each tile.
    starts: Tensor  # int64 [B * H * T]
    counts: Tensor  # int32 [B * H * T]
    order: Tensor  # int64 [B * H * T]: the order in which to start work on the tiles.


def reader_bits(selection: Selection, num_tiles: int) -> Tensor:
    """int32 [B * H * T, ceil(G / 32)]: bit g of a row is set if group g keeps that tile."""
    batch, heads, num_groups, width = selection.tiles.shape
    bits = selection.counts.new_zeros(batch * heads * num_tiles, count_runs(num_groups, 32))
    _mark_kernel[(batch * heads * num_groups,)](
        selection.tiles, selection.counts, bits, num_groups, num_tiles, width, BLOCK=256
    )
    return bits


def find_readers(selection: Selection, num_tiles: int) -> Readers:
    bits = reader_bits(selection, num_tiles)
    groups = bits.new_empty(selection.tiles.numel())
    starts, urgencies = (bits.new_empty(len(bits), dtype=torch.int64) for _ in range(2))
    counts, cursor = bits.new_empty(len(bits)), starts.new_zeros(1)
    _list_kernel[(len(bits),)](
        *(bits, selection.counts.sum(), cursor, groups, starts, counts, urgencies, bits.shape[1]),
        BLOCK=32,
        num_warps=1,
    )
    return Readers(groups, starts, counts, urgencies.argsort(descending=True, stable=True))


@triton.jit
def _urgency(tile: tl.tensor, count: tl.tensor, mean_count: tl.tensor) -> tl.tensor:
    """Popular tiles first, then window by window, and in each window the longest lists first.

    A tile that many groups want would otherwise keep one multiprocessor busy after the rest have
    finished. In a window, whichever is free first takes the longest list, which keeps them all
    in step as they sweep the queries, so that they find each other's reads in the cache.
    """
    doublings = tl.log2(tl.maximum(count / mean_count, 1.0)).to(tl.int64)
    return (doublings << 56) - (tile // _WINDOW << 28) + count


@triton.jit(do_not_specialize=["num_groups", "num_tiles", "width"])
def _mark_kernel(
    tiles_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    num_groups: tl.tensor,
    num_tiles: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(0) % num_groups
    count = tl.load(counts_ptr + row)
    for start in range(0, count, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        tiles = tl.load(tiles_ptr + row * width + slots, mask=slots < count, other=0)
        words = (row // num_groups * num_tiles + tiles) * tl.cdiv(num_groups, 32) + group // 32
        tl.atomic_or(bits_ptr + words, 1 << (group % 32), mask=slots < count, sem="relaxed")


@triton.jit
def _unpack(words_ptr: tl.tensor, words: tl.tensor, num_words: tl.tensor) -> tl.tensor:
    packed = tl.load(words_ptr + words, mask=words < num_words, other=0)
    return (packed[:, None] >> tl.arange(0, 32)[None, :]) & 1


@triton.jit(do_not_specialize=["num_words"])
def _list_kernel(
    bits_ptr: tl.tensor,
    total_ptr: tl.tensor,
    cursor_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    urgencies_ptr: tl.tensor,
    num_words: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    bits_ptr += tile * num_words
    count = 0
    for start in range(0, num_words, BLOCK):
        count += tl.sum(_unpack(bits_ptr, start + tl.arange(0, BLOCK), num_words))
    # Where a list lands varies from run to run. What it holds does not.
    end = tl.atomic_add(cursor_ptr, tl.cast(count, tl.int64), sem="relaxed")
    tl.store(starts_ptr + tile, end)
    tl.store(counts_ptr + tile, count)
    mean_count = tl.load(total_ptr).to(tl.float32) / tl.num_programs(0)
    tl.store(urgencies_ptr + tile, _urgency(tile, count, mean_count))
    for start in range(0, num_words, BLOCK):
        words = start + tl.arange(0, BLOCK)
        kept = _unpack(bits_ptr, words, num_words)
        in_word = tl.sum(kept, 1)
        places = (tl.cumsum(in_word, 0) - in_word)[:, None] + tl.cumsum(kept, 1) - 1
        groups = words[:, None] * 32 + tl.arange(0, 32)[None, :]
        tl.store(groups_ptr + end + places, groups, mask=kept != 0)
        end += tl.sum(in_word)

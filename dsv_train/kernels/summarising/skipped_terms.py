"""What the portable and the Hopper kernels for skipped tiles share: their mask and their biases."""

import math

import triton
import triton.language as tl
from torch import Tensor

from dsv_train.kernels.attention_triton import packed
from dsv_train.kernels.row_access import LOG2_E
from dsv_train.kernels.selection import count_runs
from dsv_train.kernels.summarised_attention import Skipped

_LOG2_E = tl.constexpr(LOG2_E)
_ROW_BITS = tl.constexpr(128)  # A bitmap's row is padded to the largest block of summaries.


def selected_bits(skipped: Skipped) -> Tensor:
    """int32 [B * H * G, words]: bit n of a row is set if that group selects summary n's tile."""
    selection, number = packed(skipped.selection), skipped.summaries.means.shape[2]
    words = count_runs(number, _ROW_BITS.value) * _ROW_BITS.value // 32
    bits = selection.counts.new_zeros(selection.counts.numel(), words)
    _mark_kernel[(len(bits),)](
        selection.tiles, selection.counts, bits, words, selection.tiles.shape[3], BLOCK=256
    )
    return bits


@triton.jit(do_not_specialize=["words", "width"])
def _mark_kernel(
    tiles_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    words: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(counts_ptr + row)
    for start in range(0, count, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        tiles = tl.load(tiles_ptr + row * width + slots, mask=slots < count, other=0)
        places = bits_ptr + row * words + tiles // 16
        tl.atomic_or(places, 3 << (tiles % 16 * 2), mask=slots < count, sem="relaxed")


@triton.jit
def count_summaries(num_keys: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return 2 * tl.cdiv(num_keys, TILE)


@triton.jit
def count_whole(num_keys: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The summaries of whole tiles, which need no `length_bias`."""
    return num_keys // TILE * 2


@triton.jit
def bits_of(bits_ptr: tl.tensor, row: tl.tensor, summaries: tl.tensor) -> tl.tensor:
    return bits_ptr + row.to(tl.int64) * (tl.cdiv(summaries, _ROW_BITS) * (_ROW_BITS // 32))


@triton.jit
def length_bias(summaries: tl.tensor, num_keys: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """log2 of the length of each summary's tile over a whole tile's: -inf past the end."""
    last = (num_keys - 1) // TILE
    of_last = tl.log2((num_keys - last * TILE) / TILE)
    past_whole = tl.where(summaries < 2 * last + 2, of_last, -float("inf"))
    return tl.where(summaries < 2 * last, 0.0, past_whole)


@triton.constexpr_function
def _log2(x: float) -> float:
    return math.log2(x)


@triton.jit
def corrections(spread: tl.tensor, knee: tl.tensor, TILE: tl.constexpr) -> tuple:
    """The lift in base 2, with log n of half a whole tile added, and beta / sigma."""
    beta = tl.minimum(spread, knee)
    lift = beta * (spread - beta / 2) * _LOG2_E + _log2(TILE / 2)
    return lift, tl.where(beta < spread, beta / tl.maximum(spread, 1e-30), 1.0)

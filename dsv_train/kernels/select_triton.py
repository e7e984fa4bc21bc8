"""Fused tile selection: low-rank scores, tile sums and top-k, with no full score matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from dsv_train.errors import UserError
from dsv_train.kernels import settings
from dsv_train.kernels.row_access import LOG2_E, block_for, dot, head_rows, load_rows, view
from dsv_train.kernels.selection import Selection, count_runs
from dsv_train.kernels.top_tiles import keep_best_keys, keep_best_tiles

_SCRATCH_ELEMENTS = 1 << 26  # Groups are scored in chunks whose log-sums fit in this many floats.
_TILES_PER_PROGRAM = 32
_PROBE_ROWS = 64
_PIECE_BYTES = 2**16  # A larger tile of keys is scored in pieces, to fit in shared memory.


def select(
    probes: Tensor,
    keys: Tensor,
    selection: Selection,
    first_group: int,
    keep_own: bool,
    favoured: Tensor | None,
    squared: bool = False,
) -> None:
    """Fill `selection.tiles` with each group's best `selection.counts` tiles, then zeros."""
    batch, heads, num_groups, num_probes, rank = probes.shape
    num_keys, tile_size = keys.shape[2], selection.tile_size
    if keys.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise UserError(
            f"Selection on a GPU does not take {keys.dtype}. Use bfloat16, float16 or float32."
        )
    if max(rank, num_probes, tile_size) > 256:
        raise UserError(
            f"Selection on a GPU got rank {rank}, {num_probes} probes and tiles of {tile_size}. "
            "Set each to 256 or less."
        )
    probes, keys = probes.contiguous(), keys.contiguous()
    selection.tiles.zero_()
    if num_probes == 1 and tile_size == 1 and favoured is None:
        keep_best_keys(probes[:, :, :, 0], keys, selection, first_group, keep_own)
        return

    num_tiles = count_runs(num_keys, tile_size)
    block_probes = triton.next_power_of_2(num_probes)
    # Larger tiles of keys need smaller blocks, to fit in registers and shared memory.
    tile_bytes = keys.element_size() * block_for(rank) * block_for(tile_size)
    # The library scores whole heads. Small blocks would read all those keys four times as often.
    is_whole_head = keys.element_size() == 2 and tile_size == 64 and 32 < rank <= 128
    is_light = tile_bytes <= 4096 or is_whole_head
    probe_rows = _PROBE_ROWS * (1 + is_whole_head) if is_light else 32
    block_groups = max(1, probe_rows // block_probes)
    blocks_per_head = count_runs(num_groups, block_groups)
    num_blocks = batch * heads * blocks_per_head
    step = min(num_blocks, max(1, _SCRATCH_ELEMENTS // (block_groups * num_tiles * block_probes)))
    scores = keys.new_empty(step * block_groups, num_tiles, dtype=torch.float32)
    log_sums = scores.new_empty(*scores.shape, block_probes)
    for first_block in range(0, num_blocks, step):
        blocks = min(step, num_blocks - first_block)
        _log_sums_kernel[(blocks, count_runs(num_tiles, _TILES_PER_PROGRAM))](
            view(probes.flatten(2, 3)),
            view(keys),
            log_sums,
            first_block,
            heads,
            num_groups,
            num_keys,
            LOG2_E=LOG2_E,
            FAST_LOG=settings.is_hopper(keys.device),
            PROBES=num_probes,
            RANK=rank,
            TILE=tile_size,
            TILES=_TILES_PER_PROGRAM,
            BLOCK_GROUPS=block_groups,
            BLOCK_PROBES=block_probes,
            BLOCK_RANK=block_for(rank),
            BLOCK_TILE=block_for(tile_size),
            PIECE=block_for(tile_size) // count_runs(tile_bytes, _PIECE_BYTES),
            num_warps=8 if is_whole_head else 4,
            num_stages=3 if is_light else 1,
        )
        rows = blocks * block_groups
        first_row, rows_per_head = first_block * block_groups, blocks_per_head * block_groups
        _scores_kernel[(rows,)](
            log_sums,
            scores,
            num_tiles,
            POWER=2 if squared else 1,
            PROBES=num_probes,
            BLOCK_PROBES=block_probes,
            BLOCK_TILES=max(16, 2048 // block_probes),
        )
        if favoured is not None:
            _favour_kernel[(rows,)](
                scores,
                favoured.contiguous(),
                first_row,
                rows_per_head,
                *favoured.shape,
                num_tiles,
                PROBES=num_probes,
                BLOCK=128,
            )
        keep_best_tiles(scores[:rows], first_row, rows_per_head, selection, first_group, keep_own)


@triton.jit(do_not_specialize=["first_block", "heads", "num_groups", "num_keys"])
def _log_sums_kernel(
    probes_view: tl.tuple,
    keys_view: tl.tuple,
    log_sums_ptr: tl.tensor,
    first_block: tl.tensor,
    heads: tl.tensor,
    num_groups: tl.tensor,
    num_keys: tl.tensor,
    LOG2_E: tl.constexpr,
    FAST_LOG: tl.constexpr,
    PROBES: tl.constexpr,
    RANK: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_PROBES: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_TILE: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """log_sums[group, tile, probe] = log2 of the sum over the tile of exp(probe . key)."""
    block, blocks_per_head = first_block + tl.program_id(0), tl.cdiv(num_groups, BLOCK_GROUPS)
    head = block // blocks_per_head
    rows = tl.arange(0, BLOCK_GROUPS * BLOCK_PROBES)
    groups, slots = rows // BLOCK_PROBES, rows % BLOCK_PROBES
    probes = load_rows(
        head_rows(probes_view, head, heads, num_groups * PROBES),
        block % blocks_per_head * BLOCK_GROUPS * PROBES,
        groups * PROBES + slots,
        RANK,
        BLOCK_RANK,
    )
    key_rows = head_rows(keys_view, head, heads, num_keys)
    num_tiles = tl.cdiv(num_keys, TILE)
    scratch_rows = (tl.program_id(0) * BLOCK_GROUPS + groups).to(tl.int64)
    log_sums_ptr += scratch_rows * num_tiles * BLOCK_PROBES + slots

    offsets = tl.arange(0, PIECE)
    begin = tl.program_id(1) * TILES
    end = tl.minimum(begin + TILES, num_tiles)
    whole = tl.minimum(end, num_keys // TILE) if TILE == BLOCK_TILE else begin
    # Tiles that fill the block run without masks.
    for PARTIAL in tl.static_range(2):
        for tile in range(whole if PARTIAL else begin, end if PARTIAL else whole):
            for FIRST in tl.static_range(0, BLOCK_TILE, PIECE):
                keys = load_rows(key_rows, tile * TILE + FIRST, offsets, RANK, BLOCK_RANK, PARTIAL)
                logits = dot(probes, keys.T)
                if PARTIAL:
                    inside = FIRST + offsets < tl.minimum(TILE, num_keys - tile * TILE)
                    logits = tl.where(inside[None, :], logits, -float("inf"))
                if FIRST == 0:
                    peak = tl.max(logits, 1) * LOG2_E
                    total = tl.sum(tl.exp2(logits * LOG2_E - peak[:, None]), 1)
                else:
                    new_peak = tl.maximum(peak, tl.max(logits, 1) * LOG2_E)
                    total *= tl.exp2(peak - new_peak)
                    total += tl.sum(tl.exp2(logits * LOG2_E - new_peak[:, None]), 1)
                    peak = new_peak
            # The exact logarithm would be more than a quarter of this loop's instructions.
            log_total = libdevice.fast_log2f(total) if FAST_LOG else tl.log2(total)
            tl.store(log_sums_ptr + tile * BLOCK_PROBES, peak + log_total)


@triton.jit(do_not_specialize=["num_tiles"])
def _scores_kernel(
    log_sums_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    num_tiles: tl.tensor,
    POWER: tl.constexpr,
    PROBES: tl.constexpr,
    BLOCK_PROBES: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
) -> None:
    """scores[group, tile] = the sum over probes of a power of the tile's share of the softmax."""
    row = tl.program_id(0).to(tl.int64)
    offsets, slots = tl.arange(0, BLOCK_TILES), tl.arange(0, BLOCK_PROBES)[None, :]
    log_sums_ptr += (row * num_tiles + offsets[:, None]) * BLOCK_PROBES + slots
    # Each lane keeps its own running sum, so that lanes meet only once. Its peak starts finite
    # because a lane may never see a tile.
    peaks = tl.full([BLOCK_TILES, BLOCK_PROBES], -3e38, tl.float32)
    totals = tl.zeros([BLOCK_TILES, BLOCK_PROBES], tl.float32)
    for start in range(0, num_tiles, BLOCK_TILES):
        inside = (start + offsets < num_tiles)[:, None]
        log_sums = tl.load(log_sums_ptr + start * BLOCK_PROBES, mask=inside, other=-float("inf"))
        new_peaks = tl.maximum(peaks, log_sums)
        totals = totals * tl.exp2(peaks - new_peaks) + tl.exp2(log_sums - new_peaks)
        peaks = new_peaks
    peak = tl.max(peaks, 0)[None, :]
    lse = peak + tl.log2(tl.sum(totals * tl.exp2(peaks - peak), 0))[None, :]
    for start in range(0, num_tiles, BLOCK_TILES):
        tiles = start + offsets
        inside = (tiles < num_tiles)[:, None]
        log_sums = tl.load(log_sums_ptr + start * BLOCK_PROBES, mask=inside, other=-float("inf"))
        scores = tl.sum(tl.where(slots < PROBES, tl.exp2(POWER * (log_sums - lse)), 0.0), 1)
        scores = tl.where(scores < float("inf"), scores, 0.0)  # NaN fails the comparison too.
        tl.store(scores_ptr + row * num_tiles + tiles, scores, mask=tiles < num_tiles)


@triton.jit(do_not_specialize=["first_row", "rows_per_head", "num_groups", "width", "num_tiles"])
def _favour_kernel(
    scores_ptr: tl.tensor,
    favoured_ptr: tl.tensor,
    first_row: tl.tensor,
    rows_per_head: tl.tensor,
    num_groups: tl.tensor,
    width: tl.tensor,
    num_tiles: tl.tensor,
    PROBES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lift a group's favoured tiles above `PROBES`, the most that any other can score."""
    row = tl.program_id(0).to(tl.int64)
    group = (first_row + row) % rows_per_head
    for start in range(0, width, BLOCK):
        places = start + tl.arange(0, BLOCK)
        listed = (places < width) & (group < num_groups)
        tiles = tl.load(favoured_ptr + group * width + places, mask=listed, other=-1)
        lifted = (PROBES + width - places).to(tl.float32)
        inside = (tiles >= 0) & (tiles < num_tiles)
        tl.store(scores_ptr + row * num_tiles + tiles, lifted, mask=inside)

"""Attention to the skipped tiles' summaries on a GPU.

Every query passes over all summaries, with those of its group's selected tiles masked by a bitmap.
The lift and the tilt depend on the query alone, so they are applied outside the loops.

Hopper's kernels do this in the same launch as the selected tiles. The portable ones here follow
that launch, and add to its results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv_train.kernels import attention_triton, key_major, query_major
from dsv_train.kernels.attention_triton import aligned, kernels_for, packed
from dsv_train.kernels.row_access import (
    LOG2_E,
    block_for,
    dot,
    head_rows,
    load_rows,
    load_strip,
    matrix_dot,
    store_rows,
    view,
)
from dsv_train.kernels.selection import Selection, count_runs
from dsv_train.kernels.settings import Setting, choose_summary_settings
from dsv_train.kernels.summaries import SUMMARIES_PER_TILE
from dsv_train.kernels.summarised_attention import Skipped
from dsv_train.kernels.summarising.skipped_terms import (
    bits_of,
    corrections,
    count_summaries,
    count_whole,
    length_bias,
    selected_bits,
)
from dsv_train.kernels.summarising.summaries_triton import count_splits, strip_for, sum_products

_SIZES = ["heads", "num_queries", "num_keys"]
_LOG2_E = tl.constexpr(LOG2_E)


def forward(
    qkv: tuple[Tensor, ...],
    selection: Selection,
    skipped: Skipped,
    outputs: tuple[Tensor, Tensor, Tensor],
) -> None:
    """Fill the output, the base-2 log-sum-exp, and each query's spread and skipped share."""
    (q, k, v), (out, lse, stats) = map(aligned, qkv), outputs
    setting, bits = choose_summary_settings(q, selection).forward, selected_bits(skipped)
    if setting.hopper:
        kernels_for(query_major, setting).forward(
            q, k, v, packed(selection), out, lse, setting, (skipped, bits, (stats,))
        )
    else:
        attention_triton.forward(q, k, v, selection, out, lse)
        _launch_by_query(_merge_kernel, (view(q), view(out), lse, stats, bits), q, skipped, setting)


def backward(
    grad_out: Tensor,
    qkv: tuple[Tensor, ...],
    selection: Selection,
    skipped: Skipped,
    outputs: tuple[Tensor, Tensor, Tensor],
    grads: tuple[Tensor, ...],
) -> None:
    """Fill `grads`: those of q, k, v, the means and the moments."""
    grad_out, q, k, v, out = map(aligned, (grad_out, *qkv, outputs[0]))
    (_, lse, stats), (dq, dk, dv, d_means, d_moments) = outputs, grads
    settings, bits = choose_summary_settings(q, selection), selected_bits(skipped)
    # For each query: its lse and out . grad_out as a summary sees them, and its weights in the
    # gradients of the two moments.
    shifted = stats.new_empty(*selection.counts.shape, 2, selection.group_size)
    weights = torch.empty_like(stats)
    if settings.query_grad.hopper:
        exact, selection = torch.empty_like(shifted), packed(selection)
        kernels_for(query_major, settings.query_grad).query_grad(
            *(grad_out, q, k, v, out, lse, selection, dq, exact, settings.query_grad),
            (skipped, bits, (stats, shifted, weights)),
        )
        kernels_for(key_major, settings.key_grads).key_grads(
            grad_out, q, k, v, exact, selection, dk, dv, settings.key_grads
        )
    else:
        attention_triton.backward(grad_out, q, k, v, out, lse, selection, (dq, dk, dv))
        tensors = (*map(view, (grad_out, q, out, dq)), lse, stats, shifted, weights, bits)
        _launch_by_query(_skipped_dq_kernel, tensors, q, skipped, settings.query_grad)
    sum_products(q, grad_out, weights, d_moments)
    _mean_grads(grad_out, q, shifted, bits, skipped, d_means, settings.key_grads)


def _shared_arguments(q: Tensor, skipped: Skipped, setting: Setting) -> dict[str, object]:
    return {
        "means_view": view(skipped.summaries.means),
        "heads": q.shape[1],
        "num_queries": q.shape[2],
        "num_keys": skipped.summaries.num_keys,
        "SCALE": q.shape[3] ** -0.5,
        "GROUP": skipped.selection.group_size,
        "TILE": skipped.selection.tile_size,
        "HEAD": q.shape[3],
        "BLOCK_HEAD": block_for(q.shape[3]),
        "BLOCK_QUERIES": _block_queries(skipped, setting),
        "BLOCK_MEANS": setting.keys,
        "num_warps": setting.warps,
        "num_stages": setting.stages,
    }


def _block_queries(skipped: Skipped, setting: Setting) -> int:
    return min(setting.queries, block_for(skipped.selection.group_size))


def _launch_by_query(
    kernel: triton.JITFunction,
    tensors: tuple[object, ...],
    q: Tensor,
    skipped: Skipped,
    setting: Setting,
) -> None:
    selection = skipped.selection
    parts = count_runs(selection.group_size, _block_queries(skipped, setting))
    kernel[(selection.counts.numel() * parts,)](
        *tensors,
        view(skipped.summaries.moments),
        skipped.knees,
        STRIP=strip_for(q),
        **_shared_arguments(q, skipped, setting),
    )


def _mean_grads(
    grad_out: Tensor,
    q: Tensor,
    shifted: Tensor,
    bits: Tensor,
    skipped: Skipped,
    d_means: Tensor,
    setting: Setting,
) -> None:
    """There are too few summaries to fill a GPU, so the queries are split between programs."""
    blocks = q.shape[:2].numel() * count_runs(d_means.shape[2], setting.keys)
    splits = count_splits(count_runs(blocks, 4), skipped.selection.counts.shape[2])
    parts = d_means.new_empty(splits, *d_means.shape, dtype=torch.float32)
    if setting.hopper:
        means = skipped.summaries.means
        kernels_for(key_major, setting).mean_grads(
            grad_out, q, means, shifted, bits, parts, setting
        )
    else:
        # Two accumulators of a wide head do not fit in the registers together.
        passes = [(True, False), (False, True)] if q.shape[3] > 128 else [(True, True)]
        for for_keys, for_values in passes:
            _mean_grads_kernel[(blocks, splits)](
                *map(view, (grad_out, q, parts.flatten(0, 1))),
                shifted,
                bits,
                FOR_KEYS=for_keys,
                FOR_VALUES=for_values,
                **_shared_arguments(q, skipped, setting),
            )
    total, tile_size = parts.sum(0), skipped.selection.tile_size
    # The kernels weigh every tile as a whole one.
    if partial := skipped.summaries.num_keys % tile_size:
        total[:, :, -SUMMARIES_PER_TILE:] *= partial / tile_size
    d_means.copy_(total)


@triton.jit
def _mask_bias(bits_ptr: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """-inf for the selected ones among BLOCK summaries, and otherwise 0. Loads only scalars."""
    offsets = tl.arange(0, BLOCK)
    words = tl.zeros([BLOCK], tl.int32)
    for index in tl.static_range(BLOCK // 32):
        words = tl.where(offsets // 32 == index, tl.load(bits_ptr + start // 32 + index), words)
    return tl.where((words & (1 << (offsets % 32))) != 0, -float("inf"), 0.0)


@triton.jit
def _find_queries(num_queries: tl.tensor, GROUP: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """This program's row of the bitmap, its head, its queries and the end of their group."""
    PARTS: tl.constexpr = (GROUP + BLOCK - 1) // BLOCK
    row, num_groups = tl.program_id(0) // PARTS, tl.cdiv(num_queries, GROUP)
    first = row % num_groups * GROUP
    queries = first + tl.program_id(0) % PARTS * BLOCK + tl.arange(0, BLOCK)
    return row, (row // num_groups).to(tl.int64), queries, tl.minimum(first + GROUP, num_queries)


@triton.jit
def _times_moment(
    rows: tl.tuple,
    queries: tl.tensor,
    moment: tl.tuple,
    HEAD: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
    STRIP: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """These rows times a D x D matrix, or times its transpose."""
    acc = tl.zeros([queries.shape[0], BLOCK_HEAD], tl.float32)
    for start in tl.range(0, HEAD, STRIP, num_stages=1):
        if TRANSPOSED:
            strip = load_strip(moment, tl.arange(0, BLOCK_HEAD), start, HEAD, STRIP).T
        else:
            strip = load_strip(moment, start + tl.arange(0, STRIP), 0, HEAD, BLOCK_HEAD)
        x = load_strip(rows, queries, start, HEAD, STRIP)
        acc = matrix_dot(x, strip, acc, x.dtype)
    return acc


@triton.jit(do_not_specialize=_SIZES)
def _merge_kernel(
    q_view: tl.tuple,
    out_view: tl.tuple,
    lse_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    moments_view: tl.tuple,
    knees_ptr: tl.tensor,
    means_view: tl.tuple,
    heads: tl.tensor,
    num_queries: tl.tensor,
    num_keys: tl.tensor,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_MEANS: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    row, head, queries, end = _find_queries(num_queries, GROUP, BLOCK_QUERIES)
    number, inside = count_summaries(num_keys, TILE), queries < end
    bits_ptr = bits_of(bits_ptr, row, number)
    q_rows, out_rows = head_rows(q_view, head, heads, end), head_rows(out_view, head, heads, end)
    key_rows = head_rows(means_view, head, heads, number)
    value_rows = (key_rows[0] + HEAD, key_rows[1], number)
    with_keys = head_rows(moments_view, head, heads, HEAD)
    with_values = (with_keys[0] + HEAD, with_keys[1], HEAD)

    q = load_strip(q_rows, queries, 0, HEAD, BLOCK_HEAD)
    variance = tl.sum(_times_moment(q_rows, queries, with_keys, HEAD, BLOCK_HEAD, STRIP) * q, 1)
    spread = tl.sqrt(tl.maximum(variance, 0.0)) * SCALE
    lift, ratio = corrections(spread, tl.load(knees_ptr + head % heads), TILE)
    lse_ptr += head * num_queries + queries
    # Starting from the selected tiles' peak keeps a row finite even if it has no summary.
    exact = tl.load(lse_ptr, mask=inside, other=0.0) - lift
    peak, total = exact, tl.zeros([BLOCK_QUERIES], tl.float32)
    acc = tl.zeros([BLOCK_QUERIES, BLOCK_HEAD], tl.float32)
    offsets, whole = tl.arange(0, BLOCK_MEANS), count_whole(num_keys, TILE)
    whole -= whole % BLOCK_MEANS
    # Blocks of whole tiles run without checks of length.
    for PARTIAL in tl.static_range(2):
        for start in range(whole if PARTIAL else 0, number if PARTIAL else whole, BLOCK_MEANS):
            bias = _mask_bias(bits_ptr, start, BLOCK_MEANS)
            if PARTIAL:
                bias += length_bias(start + offsets, num_keys, TILE)
            keys = load_rows(key_rows, start, offsets, HEAD, BLOCK_HEAD, PARTIAL)
            logits = dot(q, keys.T) * (SCALE * _LOG2_E) + bias[None, :]
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            values = load_rows(value_rows, start, offsets, HEAD, BLOCK_HEAD, PARTIAL)
            acc = dot(weights, values, acc * decay[:, None])
            peak = new_peak

    on_exact = tl.exp2(exact - peak)
    inverse = 1 / (on_exact + total)
    tilt = _times_moment(q_rows, queries, with_values, HEAD, BLOCK_HEAD, STRIP)
    acc += tilt * (total * ratio * SCALE)[:, None]
    acc += load_strip(out_rows, queries, 0, HEAD, BLOCK_HEAD) * on_exact[:, None]
    store_rows(out_rows, queries, acc * inverse[:, None], HEAD)
    # Several threads may have read one query's lse, and the slowest must not find the new value.
    tl.debug_barrier()
    tl.store(lse_ptr, peak + tl.log2(on_exact + total) + lift, mask=inside)
    stats_ptr += head * 2 * num_queries + queries
    tl.store(stats_ptr, spread, mask=inside)
    tl.store(stats_ptr + num_queries, total * inverse, mask=inside)


@triton.jit(do_not_specialize=_SIZES)
def _skipped_dq_kernel(
    grad_view: tl.tuple,
    q_view: tl.tuple,
    out_view: tl.tuple,
    dq_view: tl.tuple,
    lse_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    shifted_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    moments_view: tl.tuple,
    knees_ptr: tl.tensor,
    means_view: tl.tuple,
    heads: tl.tensor,
    num_queries: tl.tensor,
    num_keys: tl.tensor,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_MEANS: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    row, head, queries, end = _find_queries(num_queries, GROUP, BLOCK_QUERIES)
    number, inside = count_summaries(num_keys, TILE), queries < end
    bits_ptr = bits_of(bits_ptr, row, number)
    q_rows, grad_rows = head_rows(q_view, head, heads, end), head_rows(grad_view, head, heads, end)
    key_rows = head_rows(means_view, head, heads, number)
    value_rows = (key_rows[0] + HEAD, key_rows[1], number)
    with_keys = head_rows(moments_view, head, heads, HEAD)
    with_values = (with_keys[0] + HEAD, with_keys[1], HEAD)
    pairs = head * 2 * num_queries + queries
    spread = tl.load(stats_ptr + pairs, mask=inside, other=0.0)
    share = tl.load(stats_ptr + pairs + num_queries, mask=inside, other=0.0)
    lift, ratio = corrections(spread, tl.load(knees_ptr + head % heads), TILE)
    lse = tl.load(lse_ptr + head * num_queries + queries, mask=inside, other=0.0) - lift

    q = load_strip(q_rows, queries, 0, HEAD, BLOCK_HEAD)
    grad = load_strip(grad_rows, queries, 0, HEAD, BLOCK_HEAD)
    out = load_strip(head_rows(out_view, head, heads, end), queries, 0, HEAD, BLOCK_HEAD)
    delta = tl.sum(out.to(tl.float32) * grad.to(tl.float32), 1)
    pulled = _times_moment(grad_rows, queries, with_values, HEAD, BLOCK_HEAD, STRIP, True)
    along_tilt = tl.sum(pulled * q, 1) * SCALE
    delta -= ratio * along_tilt
    in_group = queries - row % tl.cdiv(num_queries, GROUP) * GROUP
    shifted_ptr += row.to(tl.int64) * 2 * GROUP + in_group
    tl.store(shifted_ptr, lse, mask=in_group < GROUP)
    tl.store(shifted_ptr + GROUP, delta, mask=in_group < GROUP)
    tl.store(weights_ptr + pairs + num_queries, share * ratio * SCALE, mask=inside)

    dq = pulled * (share * ratio)[:, None]
    d_lift = -tl.where(ratio < 1, share * along_tilt / tl.maximum(spread * spread, 1e-30), 0.0)
    offsets, whole = tl.arange(0, BLOCK_MEANS), count_whole(num_keys, TILE)
    whole -= whole % BLOCK_MEANS
    for PARTIAL in tl.static_range(2):
        for start in range(whole if PARTIAL else 0, number if PARTIAL else whole, BLOCK_MEANS):
            bias = _mask_bias(bits_ptr, start, BLOCK_MEANS)
            if PARTIAL:
                bias += length_bias(start + offsets, num_keys, TILE)
            keys = load_rows(key_rows, start, offsets, HEAD, BLOCK_HEAD, PARTIAL)
            values = load_rows(value_rows, start, offsets, HEAD, BLOCK_HEAD, PARTIAL)
            logits = dot(q, keys.T) * (SCALE * _LOG2_E) + bias[None, :]
            d_logits = tl.exp2(logits - lse[:, None]) * (dot(grad, values.T) - delta[:, None])
            d_lift += tl.sum(d_logits, 1)
            dq = dot(d_logits, keys, dq)

    # The derivative by sigma squared, through both the lift and the tilt.
    d_variance = d_lift * ratio / 2
    tl.store(weights_ptr + pairs, d_variance * (SCALE * SCALE), mask=inside)
    by_spread = _times_moment(q_rows, queries, with_keys, HEAD, BLOCK_HEAD, STRIP)
    dq += by_spread * (d_variance * (2 * SCALE))[:, None]
    dq_rows = head_rows(dq_view, head, heads, end)
    dq = dq * SCALE + load_strip(dq_rows, queries, 0, HEAD, BLOCK_HEAD)
    store_rows(dq_rows, queries, dq, HEAD)


@triton.jit(do_not_specialize=_SIZES)
def _mean_grads_kernel(
    grad_view: tl.tuple,
    q_view: tl.tuple,
    parts_view: tl.tuple,
    shifted_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    means_view: tl.tuple,
    heads: tl.tensor,
    num_queries: tl.tensor,
    num_keys: tl.tensor,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_MEANS: tl.constexpr,
    FOR_KEYS: tl.constexpr,
    FOR_VALUES: tl.constexpr,
) -> None:
    """Scores are [summaries, queries] here."""
    PARTS: tl.constexpr = (GROUP + BLOCK_QUERIES - 1) // BLOCK_QUERIES
    num_groups, number = tl.cdiv(num_queries, GROUP), count_summaries(num_keys, TILE)
    blocks = tl.cdiv(number, BLOCK_MEANS)
    head, start = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_MEANS
    rows, offsets = start + tl.arange(0, BLOCK_MEANS), tl.arange(0, BLOCK_QUERIES)
    base, stride, _ = head_rows(means_view, head, heads, number)
    keys = load_strip((base, stride, number), rows, 0, HEAD, BLOCK_HEAD)
    values = load_strip((base + HEAD, stride, number), rows, 0, HEAD, BLOCK_HEAD)
    shifted_ptr += head.to(tl.int64) * num_groups * 2 * GROUP

    d_keys = tl.zeros([BLOCK_MEANS, BLOCK_HEAD], tl.float32)
    d_values = tl.zeros([BLOCK_MEANS, BLOCK_HEAD], tl.float32)
    each = tl.cdiv(num_groups, tl.num_programs(1))
    begin = tl.program_id(1) * each
    # Queries past the end load as zeros and add nothing. Means past the end are never stored.
    for step in range(begin * PARTS, tl.minimum(begin + each, num_groups) * PARTS):
        group = step // PARTS
        first = group * GROUP + step % PARTS * BLOCK_QUERIES
        end = tl.minimum((group + 1) * GROUP, num_queries)
        row_bits = bits_of(bits_ptr, head * num_groups + group, number)
        bias = _mask_bias(row_bits, start, BLOCK_MEANS)
        q = load_rows(head_rows(q_view, head, heads, end), first, offsets, HEAD, BLOCK_HEAD)
        grad = load_rows(head_rows(grad_view, head, heads, end), first, offsets, HEAD, BLOCK_HEAD)
        inside = first + offsets < end
        lse_ptr = shifted_ptr + group * GROUP + first + offsets
        lse = tl.load(lse_ptr, mask=inside, other=0.0)
        weights = tl.exp2(dot(keys, q.T) * (SCALE * _LOG2_E) + bias[:, None] - lse[None, :])
        if FOR_KEYS:
            delta = tl.load(lse_ptr + GROUP, mask=inside, other=0.0)
            d_logits = weights * (dot(values, grad.T) - delta[None, :])
        if FOR_VALUES:
            d_values = dot(weights, grad, d_values)
        if FOR_KEYS:
            d_keys = dot(d_logits, q, d_keys)
    part = tl.program_id(1) * (tl.num_programs(0) // blocks) + head
    parts_ptr, parts_stride, _ = head_rows(parts_view, part, heads, number)
    if FOR_KEYS:
        store_rows((parts_ptr, parts_stride, number), rows, d_keys * SCALE, HEAD)
    if FOR_VALUES:
        store_rows((parts_ptr + HEAD, parts_stride, number), rows, d_values, HEAD)

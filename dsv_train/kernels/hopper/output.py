"""A warpgroup's share of the output: an online softmax over selected keys, then summaries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dsv_train.kernels.hopper.primitives import (
    BOX,
    load_block,
    matrix_layout,
    operand_layout,
    product_layout,
    row_dots,
    scale_rows,
    start_dots,
    store_block,
    sync_warps,
)
from dsv_train.kernels.hopper.ring import (
    free,
    free_moment,
    load_words,
    mask_summaries,
    take,
    take_moment,
    times_moment,
)
from dsv_train.kernels.row_access import LOG2_E
from dsv_train.kernels.summarising.skipped_terms import corrections, count_summaries

_LOG2_E = gl.constexpr(LOG2_E)


@gluon.jit
def attend(
    tensors: gl.tuple,
    ring: gl.tuple,
    work: gl.tuple,
    summaries: gl.tuple,
    HALF: gl.constexpr,
    TILE: gl.constexpr,
    HEAD: gl.constexpr,
) -> None:
    q_view, out_view, lse_ptr = tensors
    _, batch, head, heads, first, num_queries, kept = work
    BLOCK_KEYS: gl.constexpr = ring[0].shape[1]
    BLOCK_HEAD: gl.constexpr = ring[0].shape[2]
    SCORES: gl.constexpr = product_layout(BLOCK_KEYS)
    ROWS: gl.constexpr = gl.SliceLayout(1, SCORES)
    OUTPUT: gl.constexpr = product_layout(BLOCK_HEAD)
    OPERAND: gl.constexpr = operand_layout(BLOCK_HEAD)
    SCALE: gl.constexpr = HEAD**-0.5
    LOG2_SCALE: gl.constexpr = SCALE * _LOG2_E
    place = (batch, head, first + HALF * BOX, num_queries)
    q = load_block(q_view, place, HEAD, BLOCK_HEAD, operand_layout(BLOCK_KEYS))
    if BLOCK_HEAD > 128:  # The output alone takes half of the registers.
        q = gl.allocate_shared_memory(q.dtype, q.shape, matrix_layout(), q)
        fence_async_shared()
        sync_warps()
    blank = gl.zeros([BOX, BLOCK_KEYS], gl.float32, SCORES)
    acc = gl.zeros([BOX, BLOCK_HEAD], gl.float32, OUTPUT)
    steps = gl.cdiv(kept, BLOCK_KEYS)
    if summaries is not None:
        buffer, bits_ptr, knee, clip_keys, per_query = summaries
        product = times_moment(q, take_moment(buffer, 0))
        free_moment(buffer)
        spread = gl.sqrt(gl.maximum(row_dots(product, q, ROWS), 0.0)) * SCALE

    scores = warpgroup_mma_wait(0, deps=[start_dots(q, take(ring, 0, 0), blank)])
    free(ring, 0, 0)
    columns = gl.arange(0, BLOCK_KEYS, gl.SliceLayout(0, SCORES))
    scores = gl.where(columns[None, :] < kept - (steps - 1) * BLOCK_KEYS, scores, -float("inf"))
    peak = gl.max(scores, 1) * LOG2_SCALE
    weights = gl.exp2(scores * LOG2_SCALE - peak[:, None])
    total = gl.sum(weights, 1)
    operand = gl.convert_layout(weights.to(q.dtype), OPERAND)
    for step in range(1, steps):
        peak, total, acc, operand = _step(q, ring, step, (peak, total, acc, operand), LOG2_SCALE)

    if summaries is not None:
        lift, ratio = corrections(spread, knee, TILE)
        # Lowering the peak is the same as lifting every summary's logit.
        peak -= lift
        exact_peak, on_exact = peak, total
        end = steps + gl.cdiv(count_summaries(clip_keys, TILE), BLOCK_KEYS)
        for step in range(steps, end):
            state, block = (peak, total, acc, operand), (bits_ptr, step - steps, clip_keys)
            peak, total, acc, operand = _step(q, ring, step, state, LOG2_SCALE, block, TILE)
        steps = end
    acc = warpgroup_mma(operand, take(ring, steps - 1, 1), acc)

    queries = place[2] + gl.arange(0, BOX, ROWS)
    inside, head_start = queries < num_queries, (batch * heads + head).to(gl.int64) * num_queries
    if summaries is not None:
        on_skipped = gl.maximum(total - on_exact * gl.exp2(exact_peak - peak), 0.0)
        acc += scale_rows(times_moment(q, take_moment(buffer, 1)), on_skipped * ratio * SCALE)
        peak += lift
        stats_ptr = per_query[0] + 2 * head_start + queries
        gl.store(stats_ptr, spread, mask=inside)
        gl.store(stats_ptr + num_queries, on_skipped / total, mask=inside)
    store_block(out_view, place, scale_rows(acc, 1 / total), HEAD)
    gl.store(lse_ptr + head_start + queries, peak + gl.log2(total), mask=inside)


@gluon.jit
def _step(
    q: gl.tensor,
    ring: gl.tuple,
    step: gl.tensor,
    state: gl.tuple,
    LOG2_SCALE: gl.constexpr,
    block: gl.tuple = None,
    TILE: gl.constexpr = None,
) -> tuple:
    """A step's softmax runs while the step before it is multiplied by its values.

    block: for summaries, as `mask_summaries` takes it.
    """
    peak, total, acc, operand = state
    BLOCK_KEYS: gl.constexpr = ring[0].shape[1]
    SCORES: gl.constexpr = product_layout(BLOCK_KEYS)
    if block is not None:
        words = load_words(block, BLOCK_KEYS)
    k = take(ring, step, 0)
    v = take(ring, step - 1, 1)
    pending_scores = start_dots(q, k, gl.zeros([BOX, BLOCK_KEYS], gl.float32, SCORES))
    pending_acc = warpgroup_mma(operand, v, acc, is_async=True)
    scores = warpgroup_mma_wait(1, deps=[pending_scores])
    free(ring, step, 0)
    if block is not None:
        scores = mask_summaries(scores, words, block, TILE, 1 / LOG2_SCALE)
    new_peak = gl.maximum(peak, gl.max(scores, 1) * LOG2_SCALE)
    weights = gl.exp2(scores * LOG2_SCALE - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    total = total * decay + gl.sum(weights, 1)
    # This wait is long over. Its branch stops the assembler from moving the next one above the
    # softmax.
    take(ring, step - 1, 1)
    acc, operand = warpgroup_mma_wait(0, deps=[pending_acc, operand])
    free(ring, step - 1, 1)
    operand = gl.convert_layout(weights.to(q.dtype), operand.type.layout)
    return new_peak, total, scale_rows(acc, decay), operand

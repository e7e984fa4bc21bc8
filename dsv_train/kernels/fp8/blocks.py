"""Triton helpers that read a block of a matrix, and store it in fp8, straight or transposed.

A block's values are [ROWS / 2, COLUMNS, 2]: each even row, joined with the next. Transposed, such
a pair is one 16-bit integer. Single fp8 values must never move between threads, because ptxas up
to 12.9 corrupts them (triton-lang/triton#11111).
"""

import triton
import triton.language as tl


@triton.jit
def own_block(
    height: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    """This program's run of rows, its pairs of rows and its columns, and the matrix's size."""
    across = tl.cdiv(width, COLUMNS)
    run = tl.program_id(0) // across
    pairs = (run * (ROWS // 2) + tl.arange(0, ROWS // 2))[:, None]
    columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return run, pairs, columns, height, width


@triton.jit
def _places(block: tl.tuple, ODD: tl.constexpr) -> tuple:
    _, pairs, columns, height, width = block
    rows = 2 * pairs + ODD
    return rows.to(tl.int64) * width + columns, (rows < height) & (columns < width)


@triton.jit
def load_block(x_ptr: tl.tensor, block: tl.tuple) -> tl.tensor:
    """In float32, padded with zeros."""
    places, inside = _places(block, 0)
    even = tl.load(x_ptr + places, mask=inside, other=0.0)
    places, inside = _places(block, 1)
    return tl.join(even, tl.load(x_ptr + places, mask=inside, other=0.0)).to(tl.float32)


@triton.jit
def store_sums(sums_ptr: tl.tensor, block: tl.tuple, x: tl.tensor) -> None:
    run, _, columns, _, width = block
    sums = tl.sum(tl.sum(x, 2), 0, keep_dims=True)
    tl.store(sums_ptr + run.to(tl.int64) * width + columns, sums, mask=columns < width)


@triton.jit
def store_straight(out_ptr: tl.tensor, block: tl.tuple, x: tl.tensor) -> None:
    halves = tl.split(x)
    for ODD in tl.static_range(2):
        places, inside = _places(block, ODD)
        tl.store(out_ptr + places, halves[ODD].to(out_ptr.dtype.element_ty), mask=inside)


@triton.jit
def store_transposed(out_ptr: tl.tensor, block: tl.tuple, x: tl.tensor, padded: tl.tensor) -> None:
    """padded: the length of the rows of the transpose."""
    _, pairs, columns, _, width = block
    ROUND: tl.constexpr = (
        "cvt.rn.satfinite.e5m2x2.f32 $0, $2, $1;"
        if out_ptr.dtype.element_ty == tl.float8e5
        else "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;"
    )
    even, odd = tl.split(x)
    both = tl.inline_asm_elementwise(ROUND, "=h,r,r", [even, odd], tl.int16, is_pure=True, pack=1)
    length = padded // 2
    pointers = out_ptr.to(tl.pointer_type(tl.int16)) + columns.to(tl.int64) * length + pairs
    tl.store(pointers, both, mask=(pairs < length) & (columns < width))

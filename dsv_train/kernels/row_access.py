"""Triton helpers that move blocks of one head's tokens.

A "view" is a [B, H, S, D] tensor followed by its batch, head and token strides. "Rows" are one
head of a view: its first element, its token stride and its length.
"""

import triton
import triton.language as tl
from torch import Tensor

LOG2_E = 1.4426950408889634


def view(x: Tensor) -> tuple[Tensor, int, int, int]:
    batch, head, token, *_ = x.stride()
    return x, batch, head, token


def block_for(size: int) -> int:
    """The smallest side of a matrix product that holds `size` elements."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def head_rows(x: tl.tuple, batch_head: tl.tensor, heads: tl.tensor, length: tl.tensor) -> tuple:
    # Offsets pass 2**31 on long clips.
    batch, head = (batch_head // heads).to(tl.int64), (batch_head % heads).to(tl.int64)
    return x[0] + batch * x[1] + head * x[2], x[3], length


@triton.jit
def load_rows(
    rows: tl.tuple,
    first: tl.tensor,
    offsets: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    CHECK_END: tl.constexpr = True,
) -> tl.tensor:
    """Tokens first + offsets as [len(offsets), BLOCK_WIDTH], padded with zeros.

    Offsets that reach beyond a block must be int64. Narrower ones save registers.
    """
    base, stride, length = rows
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    inside = columns < WIDTH
    if CHECK_END:
        inside = inside & (first + offsets < length)[:, None]
    within = offsets[:, None] * stride + columns
    return tl.load(base + tl.cast(first, tl.int64) * stride + within, mask=inside, other=0.0)


@triton.jit
def _strip_pointers(
    rows: tl.tuple, tokens: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    base, stride, length = rows
    columns = column + tl.arange(0, COLUMNS)[None, :]
    inside = (tokens < length)[:, None] & (columns < WIDTH)
    return base + tokens.to(tl.int64)[:, None] * stride + columns, inside


@triton.jit
def load_strip(
    rows: tl.tuple, tokens: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """COLUMNS channels of these tokens, from `column` on, padded with zeros."""
    pointers, inside = _strip_pointers(rows, tokens, column, WIDTH, COLUMNS)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_strip(
    rows: tl.tuple, tokens: tl.tensor, column: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    pointers, inside = _strip_pointers(rows, tokens, column, WIDTH, values.shape[1])
    tl.store(pointers, values, mask=inside)


@triton.jit
def store_rows(rows: tl.tuple, tokens: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    store_strip(rows, tokens, 0, values, WIDTH)


@triton.jit
def add_to_rows(rows: tl.tuple, tokens: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    pointers, inside = _strip_pointers(rows, tokens, 0, WIDTH, values.shape[1])
    tl.atomic_add(pointers, values, mask=inside, sem="relaxed")


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    # Triton would otherwise round float32 operands to 10 bits.
    return tl.dot(a.to(b.dtype), b, acc, input_precision="ieee")


@triton.jit
def matrix_dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A product at the precision of DTYPE, but always with the range of float32."""
    if tl.bfloat16 == DTYPE:
        acc = tl.dot(a.to(DTYPE), b.to(DTYPE), acc)
    elif tl.float16 == DTYPE:
        acc = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="tf32")
    else:
        acc = dot(a, b, acc)
    return acc

"""Times our attention and selection kernels beside PyTorch's dense and block-sparse attention."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import gcd
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from dsv_train.bench import rivals
from dsv_train.errors import check_choice, check_range
from dsv_train.kernels.attention import sparse_attention
from dsv_train.kernels.select import select_tiles
from dsv_train.kernels.selection import Selection, count_runs
from dsv_train.kernels.settings import is_hopper

# cudnn, flash, flash4: dense attention. On a GPU, flash is FlashAttention-2.
# cudnn_sparse, flash4_sparse: other packages' kernels on our mask, if they are installed.
# flex: FlexAttention on our mask.
# flex_128: FlexAttention on its favourite blocks, 128 x 128, with a mask of the same density.
# dsv, selection: our attention without the selection, and the selection alone.
BASELINES = ("cudnn", "flash", "flash4", "cudnn_sparse", "flash4_sparse", "flex")
KERNELS = (*BASELINES, "flex_128", "dsv", "selection")


@dataclass(frozen=True)
class Workload:
    tokens: int
    heads: int
    head_size: int = 128
    density: float = 0.1
    group_size: int = 128
    tile_size: int = 64
    probes: int = 8
    rank: int = 16
    batch: int = 1
    dtype: torch.dtype = torch.bfloat16
    device: torch.device | str = "cuda"

    def __post_init__(self) -> None:
        check_range("density", self.density, above=0, most=1)
        sizes = ("tokens", "heads", "head_size", "group_size", "tile_size", "probes", "rank")
        for name in (*sizes, "batch"):
            check_range(name, getattr(self, name), least=1)


@dataclass(frozen=True)
class Timing:
    """Median times of one of `KERNELS`."""

    kernel: str
    forward_ms: float
    backward_ms: float
    density: float  # The share of all query-key pairs that it computed, or selected.

    @property
    def total_ms(self) -> float:
        return self.forward_ms + self.backward_ms


def time_kernels(
    workload: Workload, selection: Selection | None = None, kernels: Collection[str] = KERNELS
) -> list[Timing]:
    """Time those of `kernels` that can run this workload on its device.

    selection: used in place of a random one, with its own geometry and density.
    """
    for kernel in kernels:
        check_choice("kernel", kernel, KERNELS)
    selection = selection or random_selection(workload)
    density = _density(selection, workload.tokens)
    workload = replace(
        workload, density=density, group_size=selection.group_size, tile_size=selection.tile_size
    )
    inputs = random_inputs(workload)
    timings = []
    for kernel in kernels:
        if kernel in ("cudnn", "flash"):
            times, share = _time_dense(kernel, inputs), 1.0
        elif kernel == "flash4":
            times, share = _time_rival(rivals.flash4(inputs[0]), inputs), 1.0
        elif kernel in ("cudnn_sparse", "flash4_sparse"):
            build = rivals.cudnn_sparse if kernel == "cudnn_sparse" else rivals.flash4
            times, share = _time_rival(build(inputs[0], selection), inputs), density
        elif kernel == "flex":
            times, share = _time_flex(selection, inputs), density
        elif kernel == "flex_128":
            square = random_selection(replace(workload, group_size=128, tile_size=128))
            times, share = _time_flex(square, inputs), _density(square, workload.tokens)
        elif kernel == "dsv":
            times = time_passes(partial(sparse_attention, selection=selection), inputs)
            share = density
        else:
            times, share = _time_selection(workload, selection), density
        if times is not None:
            timings.append(Timing(kernel, *times, share))
    return timings


def random_inputs(workload: Workload) -> list[Tensor]:
    """q, k, v and the output's gradient, laid out as the model has them."""
    shape = (4, workload.batch, workload.tokens, workload.heads, workload.head_size)
    generator = torch.Generator(workload.device).manual_seed(0)
    noise = torch.randn(shape, generator=generator, dtype=workload.dtype, device=workload.device)
    return list(noise.transpose(2, 3))


def random_selection(workload: Workload) -> Selection:
    """Every group draws its tiles alone, which is the worst case for the cache."""
    rows = (workload.batch, workload.heads, count_runs(workload.tokens, workload.group_size))
    num_tiles = count_runs(workload.tokens, workload.tile_size)
    count = max(1, round(workload.density * num_tiles))
    generator = torch.Generator(workload.device).manual_seed(0)
    tiles = torch.empty(*rows, count, dtype=torch.int32, device=workload.device)
    for part in tiles.view(-1, count).split(max(1, 2**26 // num_tiles)):
        draws = torch.rand(len(part), num_tiles, generator=generator, device=workload.device)
        part.copy_(draws.topk(count, sorted=False).indices.sort().values)
    return Selection(tiles, tiles.new_full(rows, count), workload.group_size, workload.tile_size)


def time_call(call: Callable[[], object], device: torch.device, seconds: float = 0.3) -> float:
    """The median time of `call` in milliseconds, the host's share included.

    Every kernel runs for about as long, because a GPU lowers its clock under a lasting load.
    """

    def run(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / repeats

    run(1)  # Compiles.
    repeats = max(1, round(seconds / 3 / run(1)))
    return 1000 * median(run(repeats) for _ in range(3))


def time_passes(attend: Callable[..., Any], inputs: list[Tensor]) -> tuple[float, float]:
    """Forward and backward milliseconds of attend(q, k, v), given `random_inputs`."""
    qkv, grad_out = [x.detach().requires_grad_() for x in inputs[:3]], inputs[3]
    forward = time_call(lambda: attend(*qkv), grad_out.device)
    # A compiled backward pass may reuse its saved tensors, so it cannot be repeated alone.
    both = time_call(lambda: torch.autograd.grad(attend(*qkv), qkv, grad_out), grad_out.device)
    return forward, both - forward


def _density(selection: Selection, tokens: int) -> float:
    return float(selection.counts.double().mean()) / count_runs(tokens, selection.tile_size)


def _time_dense(kernel: str, inputs: list[Tensor]) -> tuple[float, float] | None:
    q, k, v = (x.detach().requires_grad_() for x in inputs[:3])
    cuda = torch.backends.cuda
    backend, can_use = {
        "cudnn": (SDPBackend.CUDNN_ATTENTION, cuda.can_use_cudnn_attention),
        "flash": (SDPBackend.FLASH_ATTENTION, cuda.can_use_flash_attention),
    }[kernel]
    with sdpa_kernel(backend):
        if q.is_cuda:
            can_run = can_use(cuda.SDPAParams(q, k, v, None, 0.0, False, False))
        else:
            can_run = kernel == "flash"
        return time_passes(scaled_dot_product_attention, inputs) if can_run else None


def _time_rival(attend: rivals.Attend | None, inputs: list[Tensor]) -> tuple[float, float] | None:
    return None if attend is None else time_passes(attend, inputs)


def _time_selection(workload: Workload, selection: Selection) -> tuple[float, float]:
    batch, heads, groups, width = selection.tiles.shape
    draw = partial(torch.randn, dtype=workload.dtype, device=workload.device)
    select = partial(
        select_tiles,
        draw(batch, heads, groups, workload.probes, workload.rank) * workload.rank**-0.5,
        draw(batch, heads, workload.tokens, workload.rank),
        selection.counts.amax((0, 2)),
        max_count=width,
        group_size=selection.group_size,
        tile_size=selection.tile_size,
    )
    return time_call(select, selection.tiles.device), 0.0


def _time_flex(selection: Selection, inputs: list[Tensor]) -> tuple[float, float] | None:
    """FlexAttention trains only on a GPU, and skips only large blocks."""
    if not inputs[0].is_cuda or selection.group_size % 128 or selection.tile_size % 64:
        return None
    with compiled_flex(selection, inputs[0], _flex_options(inputs[0], selection)) as attend:
        return time_passes(attend, inputs)


def _flex_options(q: Tensor, selection: Selection) -> dict[str, Any]:
    """For 128 x 128 on Hopper, the fastest that benchmarks/tune_flex.py found.

    The other options are not tuned.
    """
    is_narrow = selection.tile_size % 128 != 0
    if is_hopper(q.device) and q.element_size() == 2 and q.shape[-1] == 128:
        if is_narrow:
            return flex_options((128, 64, 8, 3), (64, 64, 64, 64, 4, 2), use_tma=True)
        return flex_options((128, 128, 8, 3), (64, 128, 128, 64, 8, 3), use_tma=True)
    return {"fwd_BLOCK_N": 64 if q.shape[-1] <= 128 else 32} if is_narrow else {}


def flex_options(forward: Sequence[int], backward: Sequence[int], use_tma: bool) -> dict[str, Any]:
    """FlexAttention's kernel options, from each pass's block sizes, warps and stages."""
    launch = ("num_warps", "num_stages")
    names = [f"fwd_{name}" for name in ("BLOCK_M", "BLOCK_N", *launch)]
    names += [f"bwd_{name}" for name in ("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", *launch)]
    sizes = dict(zip(names, (*forward, *backward), strict=True))
    return {**sizes, "USE_TMA": use_tma, "ROWS_GUARANTEED_SAFE": True}


@contextmanager
def compiled_flex(selection: Selection, q: Tensor, options: Any) -> Iterator[Callable[..., Any]]:
    """FlexAttention on the selection's mask. Clears the compiler's cache in memory."""
    tokens = q.shape[2]
    kept = selection.mask(count_runs(tokens, selection.tile_size))
    tiles = kept.byte().argsort(dim=-1, descending=True, stable=True).int()
    counts = selection.counts.contiguous()
    # Listed as full, the blocks need no mask inside them.
    block_mask = BlockMask.from_kv_blocks(
        torch.zeros_like(counts),
        torch.zeros_like(tiles),
        counts,
        tiles,
        BLOCK_SIZE=(selection.group_size, selection.tile_size),
        seq_lengths=(tokens, tokens),
    )
    # Each workload compiles anew, and many would pass the limit on recompilations.
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    with _flex_backward_blocks(gcd(128, selection.tile_size)):
        yield partial(compiled, block_mask=block_mask, kernel_options=options)


def _flex_backward_blocks(most_keys: int) -> AbstractContextManager[object]:
    """Narrow the default blocks: where they exceed a tile, Inductor fails whatever the options."""
    from torch._inductor.choices import InductorChoices  # Slow to import.

    defaults = InductorChoices.get_flex_attention_bwd_configs

    def narrowed(*args: Any, **kwargs: Any) -> list[Any]:
        return [
            replace(config, block_n1=most_keys, num_warps=4)
            if config.block_n1 > most_keys
            else config
            for config in defaults(*args, **kwargs)
        ]

    return patch.object(InductorChoices, "get_flex_attention_bwd_configs", narrowed)

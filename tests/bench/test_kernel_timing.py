import pytest
import torch

from dsv_train.bench import kernel_timing as kernels
from dsv_train.bench import rivals
from dsv_train.bench.kernel_timing import Workload, random_inputs, random_selection, time_kernels
from dsv_train.errors import UserError
from dsv_train.kernels.attention import sparse_attention
from tests.kernels.cases import relative_error, with_gradients

SMALL = Workload(512, 2, head_size=16, density=0.25, dtype=torch.float32, device="cpu")


def test_a_cpu_times_what_it_has(monkeypatch):
    clock = iter([2.0, 7.0, 1.0, 3.0, 0.5])
    monkeypatch.setattr(kernels, "time_call", lambda call, device: (call(), next(clock))[1])
    given = random_selection(Workload(512, 2, density=0.5, tile_size=32, device="cpu"))
    assert time_kernels(SMALL, given) == [
        kernels.Timing("flash", 2.0, 5.0, 1.0),
        kernels.Timing("dsv", 1.0, 2.0, 0.5),
        kernels.Timing("selection", 0.5, 0.0, 0.5),
    ]


def test_random_selection_has_the_density_asked_for():
    selection = random_selection(SMALL)
    assert (selection.mask(8).sum(-1) == 2).all()
    assert (selection.tiles.diff() > 0).all()


def test_bad_requests_are_refused():
    with pytest.raises(UserError, match="density=0"):
        Workload(512, 2, density=0)
    with pytest.raises(UserError, match="kernel=fast"):
        time_kernels(SMALL, kernels=["fast"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "head_size, tile_size",
    [(128, 64), (128, 128), *(pytest.param(n, 64, marks=pytest.mark.slow) for n in (64, 256))],
)
def test_flex_baseline_does_the_same_work(head_size, tile_size):
    workload = Workload(2048, 2, head_size, density=0.3, tile_size=tile_size)
    (*qkv, grad_out), selection = random_inputs(workload), random_selection(workload)
    ours = with_gradients(lambda *x: sparse_attention(*x, selection), qkv, grad_out)
    options = kernels._flex_options(grad_out, selection)
    with kernels.compiled_flex(selection, grad_out, options) as attend:
        theirs = with_gradients(attend, qkv, grad_out)
    for a, b in zip(ours, theirs, strict=True):
        assert relative_error(a, b.double()) < torch.finfo(torch.bfloat16).eps


@pytest.mark.gpu
@pytest.mark.parametrize(
    "build, tile_size", [("cudnn_sparse", 64), ("cudnn_sparse", 128), ("flash4", 128)]
)
def test_rivals_do_the_same_work(build, tile_size):
    workload = Workload(2048, 2, density=0.3, tile_size=tile_size)
    (*qkv, grad_out), selection = random_inputs(workload), random_selection(workload)
    attend = getattr(rivals, build)(grad_out, selection)
    if attend is None:
        pytest.skip("It needs Hopper, and its own package.")
    ours = with_gradients(lambda *x: sparse_attention(*x, selection), qkv, grad_out)
    for a, b in zip(ours, with_gradients(attend, qkv, grad_out), strict=True):
        assert relative_error(a, b.double()) < torch.finfo(torch.bfloat16).eps

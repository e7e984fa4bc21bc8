from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import config as inductor_config

from tests.small_runs import SPARSE_FROM_STEP_2, RandomData, small_trainer, take_steps

DATA = RandomData(((8, 10, 13),))
# A budget that follows a young profile changes from step to step.
MOVING_BUDGETS = [
    *SPARSE_FROM_STEP_2,
    "attention.observe_every=1",
    "attention.density=0.4",
    "attention.near_density=0.2",
    "optimizer.lr=0.02",
    "trainer.global_batch=1",
]


def compile_with(backend, monkeypatch):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    real = partial(torch.compile, backend=counter, fullgraph=True)
    # Inductor's options concern its GPU kernels, and a counting back end does not take them.
    monkeypatch.setattr(torch, "compile", lambda call, options=None, **more: real(call, **more))
    return counter


def test_one_graph_for_each_stage_serves_all_blocks_and_budgets(monkeypatch):
    counter = compile_with("aot_eager", monkeypatch)
    trainer = small_trainer(*MOVING_BUDGETS, "trainer.compile=true", data=DATA)
    rows, widths = [], set()
    for _ in range(6):
        rows += take_steps(trainer, 1, DATA)
        widths |= {int(m.selector.max_count) for m in trainer.attention.modules if m.selector}
    assert len(widths) > 1
    assert counter.frame_count == 2
    expected = take_steps(small_trainer(*MOVING_BUDGETS, data=DATA), 6, DATA)
    assert rows == [pytest.approx(row, rel=1e-3) for row in expected]


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["dsv", "dsv_paper", "window"])
def test_compiled_blocks_take_clips_of_several_shapes(attention, monkeypatch):
    compile_with("aot_eager", monkeypatch)
    data = RandomData(((9, 15, 16), (4, 8, 8), (1, 7, 9)))
    overrides = [f"attention={attention}", *SPARSE_FROM_STEP_2, "attention.density=0.5"]
    rows = take_steps(small_trainer(*overrides, "trainer.compile=true", data=data), 4, data)
    expected = take_steps(small_trainer(*overrides, data=data), 4, data)
    assert rows == [pytest.approx(row, rel=1e-3) for row in expected]


def test_both_passes_compile_without_the_fusion_that_loses_gradients(monkeypatch):
    """It needs a GPU, where test_gpu.py compares the gradients themselves."""
    fuses = {}

    def record(graph, _inputs, **settings):
        fuses[settings.get("is_backward", False)] = inductor_config.triton.mix_order_reduction
        return make_boxed_func(graph)

    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.compile_fx._compile_fx_inner", record)
    with torch.compiler.config.patch(force_disable_caches=True):
        take_steps(small_trainer("attention=dense", "trainer.compile=true"), 1)
    assert fuses == {False: False, True: False}


def test_inductor_keeps_the_observations_and_the_results(device, monkeypatch):
    counter = compile_with("inductor", monkeypatch)
    overrides = [*SPARSE_FROM_STEP_2, "attention.density=0.5", "trainer.recompute=keep_attention"]
    compiled = small_trainer(*overrides, "trainer.compile=true", device=device)
    eager = small_trainer(*overrides, device=device)
    rows, expected = take_steps(compiled, 3), take_steps(eager, 3)
    harms = [trainer.attention.stages.harms() for trainer in (compiled, eager)]
    torch.testing.assert_close(*harms, rtol=1e-2, atol=1e-6)
    assert rows == [pytest.approx(row, rel=1e-3) for row in expected]
    assert counter.frame_count == 2

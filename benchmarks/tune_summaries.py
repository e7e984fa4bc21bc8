"""Time candidate settings of the kernels for skipped tiles, to choose those in kernels/settings.py.

python benchmarks/tune_summaries.py --head-size 128 --tokens 131072 --heads 4

These are the portable kernels. It uses float16, since bfloat16 would take Hopper's own.
"""

import argparse
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from tune_attention import parse_workload, survivors

from dsv_train.bench.kernel_timing import Workload, random_inputs, random_selection
from dsv_train.kernels.settings import Setting, choose_summary_settings
from dsv_train.kernels.summarised_attention import attend_selected

KERNELS = {"forward": "_merge_kernel", "query_grad": "_skipped_dq_kernel"}
KERNELS |= {"key_grads": "_mean_grads_kernel"}
BY_QUERY = [(128, 64, 8, 3), (128, 128, 8, 2), (128, 32, 8, 3), (64, 64, 4, 2), (64, 32, 4, 3)]
BY_TILE = [(64, 128, 8, 3), (64, 64, 4, 2), (32, 64, 4, 3), (32, 128, 8, 3), (128, 128, 8, 2)]
REPEATS = 3


def run(
    workload: Workload, name: str | None = None, setting: Setting | None = None
) -> list[Tensor]:
    """Both passes, with one kernel's setting replaced."""
    *inputs, grad = random_inputs(workload)
    inputs = [x.requires_grad_() for x in inputs]
    selection = random_selection(workload)
    settings = choose_summary_settings(grad, selection)
    settings = settings if name is None else replace(settings, **{name: setting})
    knees = torch.ones(workload.heads, device=grad.device)
    with patch(
        "dsv_train.kernels.summarising.skipped_triton.choose_summary_settings", lambda *_: settings
    ):
        out = attend_selected(*inputs, selection, knees)
        return [out.detach(), *torch.autograd.grad(out, inputs, grad)]


def check(workload: Workload, name: str, setting: Setting) -> None:
    small = replace(workload, tokens=16_384, heads=2)
    for result, truth in zip(run(small, name, setting), run(small), strict=True):
        error = float((result - truth).float().norm() / truth.float().norm())
        if not error < torch.finfo(truth.dtype).eps:
            raise ValueError(f"its results are off by {error:.1e}")


def milliseconds(workload: Workload, name: str, setting: Setting) -> float:
    run(workload, name, setting)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(REPEATS):
            run(workload, name, setting)
        torch.cuda.synchronize()
    launches = [event for event in trace.events() if event.name == KERNELS[name]]
    return sum(event.device_time for event in launches) / REPEATS / 1e3


def trials() -> list[tuple[str, Setting]]:
    shapes = {name: BY_TILE if name == "key_grads" else BY_QUERY for name in KERNELS}
    return [(name, Setting(*shape)) for name in KERNELS for shape in shapes[name]]


def main() -> None:
    workload, _ = parse_workload(argparse.ArgumentParser(description=__doc__))
    workload = replace(workload, dtype=torch.float16)
    passed = survivors([partial(check, workload, *trial) for trial in trials()])
    print(torch.cuda.get_device_name(), workload)
    for trial, ok in zip(trials(), passed, strict=True):
        if ok:
            print(f"{trial[0]:<11}{milliseconds(workload, *trial):8.3f} ms  {trial[1]}")


if __name__ == "__main__":
    main()

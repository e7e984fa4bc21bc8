"""What the loss guard and the observations cost, as shares of a run's time.

    python benchmarks/guard_cost.py recipe=2_7b_130k 'bench.tokens=[131072]' bench.blocks=4

It takes the options of `dsv bench`, and times steps as it does, and one check.
"""

import sys
import time
from dataclasses import replace

import torch

from dsv_train.bench.steps import Stepper, past_warmup, time_in_turns
from dsv_train.configs.load import load_config
from dsv_train.configs.schema import Config
from dsv_train.training.loss_guard import run_check

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def check_seconds(stepper: Stepper, tokens: int) -> float:
    """A check ends by reading its losses, so the GPU is idle before and after it."""
    count = stepper.trainer.config.attention.guard_clips
    clips = [replace(stepper.batch, places=[place]) for place in range(count)]
    start = time.perf_counter()
    run_check(stepper.trainer, clips, {tokens: 1})
    return time.perf_counter() - start


def measure(config: Config, tokens: int, density: float) -> list[str]:
    attention = past_warmup(config.attention, density, "always")
    stepper = Stepper(replace(config, attention=attention), tokens, DEVICE)
    check_seconds(stepper, tokens)  # Compiles its kernels.
    check = check_seconds(stepper, tokens)
    wait = stepper.trainer.attention.stages.guard.due - stepper.trainer.step - 1
    (result,) = time_in_turns([stepper], "step", tokens, density)
    step = (result.ms - result.observing_ms) / 1000
    costs = check / wait, result.observing_ms / 1000
    shares = [f"{cost / (step + sum(costs)):.2%}" for cost in costs]
    return [f"{tokens:,}", f"{stepper.kept:.1%}", f"{step:.2f}", f"{check:.2f}", str(wait), *shares]


def main(overrides: list[str]) -> None:
    config = load_config(overrides)
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU")
    print("| Tokens | Keys | Step (s) | Check (s) | Steps between | Guard | Observations |")
    print("|---" * 7 + "|")
    for tokens in config.bench.tokens or [2**17]:
        for density in config.bench.densities:
            print(f"| {' | '.join(measure(config, tokens, density))} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

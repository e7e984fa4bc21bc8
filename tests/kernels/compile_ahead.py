"""Compiles the kernels for a GPU that need not be there, and prints what each one takes.

python -m tests.kernels.compile_ahead CAPABILITY,DTYPE,HEAD_SIZE,GROUP_SIZE,TILE_SIZE ...

It needs a process of its own, because Triton's interpreter cannot be turned off once it is on.
"""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from dsv_train.kernels import (
    attention_triton,
    select_triton,
    settings,
)
from dsv_train.kernels.selection import Selection
from dsv_train.kernels.summaries import Summaries
from dsv_train.kernels.summarised_attention import Skipped
from dsv_train.kernels.summarising import skipped_triton, summaries_triton


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps its kernels by device.

    def get_current_stream(self, device):
        return 0


def launch_all(capability, dtype, head_size, group_size, tile_size):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    settings.is_hopper = lambda device: capability == 90

    for tokens, heads, width, deterministic in [(1024, 2, 1, False), (1777, 3, 7, True)]:
        torch.use_deterministic_algorithms(deterministic)
        x = torch.zeros(1, tokens, heads, head_size, dtype=dtype).transpose(1, 2)
        lse = torch.zeros(1, heads, tokens)
        rows = (1, heads, -(-tokens // group_size))
        counts = torch.ones(rows, dtype=torch.int32)
        selection = Selection(counts.new_zeros(*rows, width), counts, group_size, tile_size)
        attention_triton.forward(x, x, x, selection, x, lse)
        attention_triton.backward(x, x, x, x, x, lse, selection, (x, x, x))
        probes = x.new_zeros(*rows, 1 if tile_size == 1 else 8, 16)
        select_triton.select(probes, x[..., :16], selection, 0, True, None)
        select_triton.select(probes, x[..., :16], selection, 0, True, selection.tiles[0, 0])
        if tile_size > 1:
            padded = replace(selection, ends=counts[0, 0, :1])
            attention_triton.forward(x, x, x, padded, x, lse)
            attention_triton.backward(x, x, x, x, x, lse, padded, (x, x, x))
            whole_heads = x.new_zeros(*rows, 8, head_size)
            select_triton.select(whole_heads, x, selection, 0, True, None, True)
            launch_summaries(x, lse, selection)
            launch_summaries(x, lse, padded)


def launch_summaries(x, lse, selection):
    _, heads, tokens, size = x.shape
    means = x.new_zeros(1, heads, 2 * -(-tokens // selection.tile_size), 2 * size)
    moments = x.new_zeros(1, heads, size, 2 * size)
    moments = moments.float() if x.dtype == torch.float16 else moments
    summaries, stats = Summaries(means, moments, tokens), lse.new_zeros(1, heads, 2, tokens)
    skipped = Skipped(summaries, selection, torch.ones(heads))
    summaries_triton.forward(x, x, selection.tile_size, summaries, lse)
    summaries_triton.backward(x, x, selection.tile_size, (means, lse), summaries, x, x)
    qkv, outputs = (x, x, x), (x, lse, stats)
    skipped_triton.forward(qkv, selection, skipped, outputs)
    skipped_triton.backward(x, qkv, selection, skipped, outputs, (*qkv, means, moments))


def only_compile(note):
    """From now on, a launch compiles its kernel and calls `note` with the function and that."""
    launch = triton.JITFunction.run

    def run(self, *args, grid, warmup, **kwargs):
        note(self.fn, launch(self, *args, grid=grid, warmup=True, **kwargs))

    triton.JITFunction.run = run


def main():
    compiled = {}

    def note(function, kernel):
        compiled[case].append([function.__module__, kernel.metadata.shared, kernel.hash])

    only_compile(note)
    for case in sys.argv[1:]:
        compiled[case] = []
        capability, dtype, *sizes = case.split(",")
        launch_all(int(capability), getattr(torch, dtype), *map(int, sizes))
    print(json.dumps(compiled))


if __name__ == "__main__":
    main()

"""Runs a function on several real processes, joined by gloo."""

import multiprocessing
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Forked from a server that has done the imports, a rank starts in a fraction of a second.
multiprocessing.set_forkserver_preload(
    ["dsv_train.commands.train", "torch._dynamo", "tests.preload"]
)


def run_on_ranks(count, function, *arguments):
    """Each rank's result. The function must be importable, and its result picklable."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _run_rank, (count, Path(folder), function, arguments), count, start_method="forkserver"
        )
        return [torch.load(Path(folder, f"{rank}.pt"), weights_only=False) for rank in range(count)]


def _run_rank(rank, count, folder, function, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), count)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=count, timeout=timedelta(minutes=3)
    )
    torch.save(function(*arguments), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()

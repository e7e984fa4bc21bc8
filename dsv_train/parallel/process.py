"""Joining the ranks that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


def local_ranks() -> int:
    """Ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@contextmanager
def process_group() -> Iterator[torch.device]:
    """Yield this rank's device, with torch.distributed running if there is a launcher."""
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        cards = torch.cuda.device_count()
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % cards)
        torch.cuda.set_device(device)
        # NCCL refuses two ranks on one card.
        if local_ranks() <= cards:
            backend = "cpu:gloo,cuda:nccl"
    if "RANK" not in os.environ or dist.is_initialized():
        yield device
        return
    dist.init_process_group(backend)
    yield device
    # Not after an error: the other ranks may be inside a collective, and this would wait for them.
    dist.destroy_process_group()

"""Joining the ranks that torchrun started."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

_SECONDS_TO_JOIN = 1800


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
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group(
        backend, store=fresh_store(store, rank, size), rank=rank, world_size=size
    )
    yield device
    # Not after an error: the other ranks may be inside a collective, and this would wait for them.
    dist.destroy_process_group()


def fresh_store(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of the store that no earlier ranks have used. All ranks must call this.

    torchrun keeps its store over a restart, so new ranks would find the addresses of dead ones.
    Its count of restarts differs between nodes, so it cannot name the part. The first rank does.
    """
    if rank:
        name = store.get(f"dsv/answer/{store.add('dsv/questions', 1)}").decode()
        store.add(f"{name}/joined", 1)
        return dist.PrefixStore(name, store)
    name, answered = uuid.uuid4().hex, 0
    deadline = time.monotonic() + _SECONDS_TO_JOIN
    while (joined := 1 + store.add(f"{name}/joined", 0)) < size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Only {joined} of {size} ranks have started.")
        while answered < store.add("dsv/questions", 0):
            answered += 1
            store.set(f"dsv/answer/{answered}", name)
        time.sleep(0.01)
    return dist.PrefixStore(name, store)

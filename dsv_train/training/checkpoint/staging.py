"""A rank's shards in host memory, laid out as the files that they become.

The files are safetensors as torch's distributed checkpoint writes them, and its reader loads
them. Its writer is not used: it copies each file once more while it holds the GIL, which would
stall the training thread.
"""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dsv_train.models.weight_files import file_header, fill_files
from dsv_train.parallel.fsdp import local
from dsv_train.training.checkpoint.snapshot import Parts

# Pinned memory comes in powers of two, so files fill one and stop.
_FILE_BYTES = 2**30
_CHUNK_BYTES = 2**25
_WRITERS = 4


class Staging:
    """Its memory is taken once, so that no save waits for it or finds too little."""

    def __init__(self, parts: Parts, rank: int, device: torch.device) -> None:
        # A stream of its own, so that a save need not queue behind a step under way.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._files: dict[str, _File] = {}
        for part, tensors in parts.items():
            mine = {name: _bytes(x) for name, x in tensors.items() if _is_written_by(rank, x)}
            for number, names in enumerate(fill_files(mine, _FILE_BYTES)):
                file = _File({name: tensors[name] for name in names}, self._stream is not None)
                self._files[f"{part}/rank{rank:05d}-{number:03d}.safetensors"] = file

    @torch.no_grad()
    def copy(self, after: torch.cuda.Event | None) -> None:
        """Take the tensors' present values. They are free to change once this returns."""
        if self._stream is None:
            for file in self._files.values():
                file.copy()
            return
        # A thread's default device is GPU 0. Leaving the stream would select it, and so make a
        # CUDA context there for every rank that saves from the stop coordinator's thread.
        with torch.cuda.device(self._stream.device):
            if after is not None:
                self._stream.wait_event(after)
            with torch.cuda.stream(self._stream):
                for file in self._files.values():
                    file.copy()
            self._stream.synchronize()

    def write(self, folder: Path) -> dict[str, str]:
        """Returns each file's SHA-256."""
        with ThreadPoolExecutor(_WRITERS, thread_name_prefix="checkpoint") as pool:
            sums = pool.map(lambda name: self._files[name].write(folder / name), self._files)
            return dict(zip(self._files, sums, strict=True))


class _File:
    def __init__(self, tensors: dict[str, Tensor], pinned: bool) -> None:
        # The widest types first, which keeps every tensor aligned.
        tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
        shards = {name: local(x.detach()) for name, x in tensors.items()}
        offsets = json.dumps({name: {"saved_offsets": _offsets(x)} for name, x in tensors.items()})
        self._header = file_header(shards, {"format": "pt", "DCP_SHARDING_INFO": offsets})
        sizes = [x.nbytes for x in shards.values()]
        self._data = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._copies = [
            (place.view(x.dtype).view(shards[name].shape), x)
            for place, (name, x) in zip(self._data.split(sizes), tensors.items(), strict=True)
        ]

    def copy(self) -> None:
        for target, source in self._copies:
            target.copy_(local(source), non_blocking=True)

    def write(self, path: Path) -> str:
        data, checksum = self._data.numpy().data, hashlib.sha256()
        chunks = (data[at : at + _CHUNK_BYTES] for at in range(0, len(data), _CHUNK_BYTES))
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            for chunk in (memoryview(self._header), *chunks):
                checksum.update(chunk)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):
                # Left in the page cache, it would push out the latents.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return checksum.hexdigest()


def _is_written_by(rank: int, x: Tensor) -> bool:
    """Of the ranks that hold the same values, the first writes them."""
    if not isinstance(x, DTensor):
        return rank == 0
    places = zip(x.placements, x.device_mesh.get_coordinate() or (), strict=True)
    return _bytes(x) > 0 and not any(how.is_replicate() and index for how, index in places)


def _bytes(x: Tensor) -> int:
    return local(x.detach()).nbytes


def _offsets(x: Tensor) -> list[int]:
    """Where this rank's shard starts in the whole tensor."""
    if isinstance(x, DTensor):
        return [int(offset) for offset in x.__create_chunk_list__()[0].offsets]
    return [0] * x.ndim

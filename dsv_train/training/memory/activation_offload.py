"""Activation checkpointing that keeps each block's input and attention output in host memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsv_train.training.memory.recomputation import recomputed
from dsv_train.training.memory.transfers import CopyStream, HostCopy


class ActivationOffload:
    """A block's tensors leave during the next block's forward pass, and return during its backward.

    torch's `save_on_cpu` copies on the computing stream, and does not see the results that
    selective checkpointing keeps.
    """

    def __init__(self, blocks: int, device: torch.device) -> None:
        self._blocks, self._stream = blocks, CopyStream(device)
        self._previous: _Stash | None = None

    def run(
        self, block: int, forward: Callable[..., Any], mode: str, *args: Any
    ) -> tuple[Any, Callable[[], None]]:
        """Returns the block's outputs, and what to call when its backward pass begins."""
        if block == 0:
            # Pinned memory is reused only once its copies are done, so the host must not run ahead.
            self._stream.synchronize()
            self._previous = None
        previous, stash = self._previous, _Stash(self._stream)
        # The other arguments are small, or shared by all blocks.
        tokens = args[0].data_ptr()

        def pack(x: Tensor) -> Callable[[], Tensor]:
            return stash.add(x).take if x.data_ptr() == tokens else x.detach

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
            outputs = recomputed(forward, mode, *args, store=lambda x: stash.add(x).take)

        if previous is not None:
            previous.release()
        # The last block's backward pass comes next, so its tensors stay.
        self._previous = stash if block + 1 < self._blocks else None
        if self._previous is not None:
            stash.send()
        return outputs, partial(_fetch, stash, previous)


def _fetch(*stashes: "_Stash | None") -> None:
    for stash in stashes:
        if stash is not None:
            stash.fetch()


class _Saved:
    """One tensor, on the GPU, on the host or on its way."""

    def __init__(self, x: Tensor, stream: CopyStream) -> None:
        self.tensor: Tensor | None = x.detach()
        self.host: HostCopy | None = None
        self.arrival: Any = None
        self._stream, self._device, self._dtype = stream, x.device, x.dtype
        self._bytes = x.untyped_storage().nbytes()
        self._layout = x.storage_offset(), x.shape, x.stride()

    def allocate(self) -> Tensor:
        """With the original's strides, on which compiled code relies."""
        storage = torch.empty(self._bytes, dtype=torch.uint8, device=self._device).untyped_storage()
        empty = torch.empty(0, dtype=self._dtype, device=self._device)
        self.tensor = empty.set_(storage, *self._layout)
        return self.tensor

    def take(self) -> Tensor:
        """Only once, so that the memory is freed as the backward pass goes on."""
        x, self.tensor = self.tensor, None
        assert x is not None, "An offloaded block's backward pass can run only once."
        if self.arrival is not None:
            self._stream.wait(self.arrival)
        return x


class _Stash:
    """What one block keeps of one forward pass. Its tensors travel together."""

    def __init__(self, stream: CopyStream) -> None:
        self._stream, self._departure = stream, None
        self._saved: list[_Saved] = []

    def add(self, x: Tensor) -> _Saved:
        self._saved.append(_Saved(x, self._stream))
        return self._saved[-1]

    def send(self) -> None:
        pairs = []
        for saved in self._saved:
            assert saved.tensor is not None
            if saved.tensor.ndim and saved.tensor.numel():  # Scalars may be on the host already.
                saved.host = HostCopy(saved.tensor)
                pairs += saved.host.taking(saved.tensor)
        self._departure = self._stream.start(pairs)

    def release(self) -> None:
        self._stream.wait(self._departure)
        for saved in self._saved:
            if saved.host is not None:
                saved.tensor = None

    def fetch(self) -> None:
        for saved in self._saved:
            if saved.host is not None:
                saved.arrival = self._stream.start(saved.host.filling(saved.allocate()))
                saved.host = None

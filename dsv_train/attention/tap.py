"""A look at a block's Q and K that compilation and activation checkpointing leave alone."""

from collections.abc import Callable
from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import Tensor

# An operator takes only tensors and numbers, so it finds its tap by a number.
_TAPS: "WeakValueDictionary[int, Tap]" = WeakValueDictionary()
_NUMBERS = count()


class Tap:
    """Passes Q and K to `listener`, once each time that it is set.

    The compiler sees one opaque operator whether or not anyone listens, so observing a step needs
    no second graph. The pass that checkpointing repeats finds the listener gone.
    """

    def __init__(self) -> None:
        self.listener: Callable[[Tensor, Tensor], None] | None = None
        # A tensor, so that all blocks share one compiled graph.
        self._number = torch.tensor([next(_NUMBERS)], device="cpu")
        _TAPS[int(self._number)] = self

    def __call__(self, q: Tensor, k: Tensor) -> None:
        _tap(q.detach(), k.detach(), self._number)


# Declared as mutating, since the compiler drops an operator with no result and no effect.
@torch.library.custom_op("dsv_train::tap", mutates_args=("number",))
def _tap(q: Tensor, k: Tensor, number: Tensor) -> None:
    tap = _TAPS[int(number)]
    listener, tap.listener = tap.listener, None
    if listener is not None:
        with torch.autocast(q.device.type, enabled=False):
            listener(q, k)

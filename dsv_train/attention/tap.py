"""Access to a block's Q, K, V and output gradient, under compilation and checkpointing too."""

from collections.abc import Callable
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from dsv_train.kernels.joint.text_keys import TextKeys
from dsv_train.kernels.operators import define_operator

Listener = Callable[[Tensor, Tensor, Tensor, Tensor | None, TextKeys | None], None]

# An operator takes only tensors and numbers, so it finds its tap by a number.
_TAPS: "WeakValueDictionary[int, Tap]" = WeakValueDictionary()
_NUMBERS = count()


class Tap:
    """Calls each listener once, each time that it is set.

    The compiler sees the same opaque operators whether or not anyone listens, so observing a step
    needs no second graph. The pass that checkpointing repeats finds the listener gone.
    """

    def __init__(self) -> None:
        self.listener: Listener | None = None
        self.gradient_listener: Callable[[Tensor], None] | None = None
        number = next(_NUMBERS)
        _TAPS[number] = self
        # Tensors, so that all blocks share one compiled graph.
        with torch.inference_mode(False):
            self._number = torch.tensor([number], device="cpu")
            self._anchor = self._number.double().requires_grad_()

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        near: Tensor | None = None,
        text: TextKeys | None = None,
    ) -> None:
        """near: each group's nearest tiles, for a listener that does not know the clip's grid."""
        of_text = (None if x is None else x.detach() for x in text or (None, None, None))
        _tap(q.detach(), k.detach(), v.detach(), near, *of_text, self._number)

    def notify(
        self, q: Tensor, k: Tensor, v: Tensor, near: Tensor | None, text: TextKeys | None
    ) -> None:
        listener, self.listener = self.listener, None
        if listener is not None:
            with torch.autocast(q.device.type, enabled=False):
                listener(q, k, v, near, text)

    def output(self, out: Tensor) -> Tensor:
        """Return `out`, whose gradient then goes to `gradient_listener` too."""
        return _TapGradient.apply(out, self._anchor) if out.requires_grad else out


def _notify(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    near: Tensor | None,
    text_k: Tensor | None,
    text_v: Tensor | None,
    lengths: Tensor | None,
    number: Tensor,
) -> None:
    text = None if text_k is None or text_v is None else TextKeys(text_k, text_v, lengths)
    _TAPS[int(number)].notify(q, k, v, near, text)


def _notify_of_gradient(grad: Tensor, anchor: Tensor) -> Tensor:
    if (tap := _TAPS.get(int(anchor))) is not None:
        listener, tap.gradient_listener = tap.gradient_listener, None
        if listener is not None:
            listener(grad)
    return torch.zeros_like(anchor)


# Declared as mutating, since the compiler drops an operator with no result and no effect.
_tap = define_operator("tap", _notify, lambda *_: None, mutates=("number",))
# Its result is the anchor's gradient, which keeps it in a compiled backward pass.
_tap_gradient = define_operator(
    "tap_gradient", _notify_of_gradient, lambda _grad, anchor: torch.empty_like(anchor)
)


class _TapGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, anchor: Tensor) -> Tensor:
        ctx.save_for_backward(anchor)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, _tap_gradient(grad, *ctx.saved_tensors)

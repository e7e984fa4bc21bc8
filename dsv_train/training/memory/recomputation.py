"""Activation checkpointing that keeps the results which cost most to compute again.

torch's selective checkpointing cannot keep a compiled block's matrix products, which write into
buffers that the compiler owns, and it cannot move what it keeps to the host.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

from dsv_train.attention.block_attention import DENSE_OPS, SPARSE_OPS
from dsv_train.kernels.fp8.activation import activated_product
from dsv_train.kernels.summaries import SUMMARISE_OP

# Takes a tensor, and returns the call that gives it back.
Store = Callable[[Tensor], Callable[[], Tensor]]

_aten = torch.ops.aten
_PLACE_OF_WEIGHT: dict[Any, int] = {_aten.mm: 1, _aten.addmm: 2, _aten._scaled_mm: 1}


def _in_place(x: Tensor) -> Callable[[], Tensor]:
    return x.detach().detach


def recomputed(
    forward: Callable[..., Any], mode: str, tokens: Tensor, *args: Any, store: Store = _in_place
) -> Any:
    """Run a block under checkpointing. mode: a value of trainer.recompute that recomputes."""
    # Blocks draw no random numbers, so there is no generator state to restore.
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    if mode != "all" and torch.is_grad_enabled():
        shared = mode, tokens.shape[-1], deque[Any]()
        options["context_fn"] = lambda: (_Keep(*shared, store), _Replay(*shared))
    return checkpoint(forward, tokens, *args, **options)


class _Pass(TorchDispatchMode):
    supports_higher_order_operators = True  # Back ends other than Inductor launch Triton as one.

    def __init__(self, mode: str, width: int, kept: deque[Any]) -> None:
        super().__init__()
        self._keeps_outputs, self._width, self._kept = mode == "keep_outputs", width, kept

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or a compiled block would run eagerly.

    def _is_kept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if op in DENSE_OPS:
            return not _is_text_attention(*args, *kwargs.values())
        if op in SPARSE_OPS:
            return True
        return self._keeps_outputs and (op is SUMMARISE_OP or self._ends_mlp(op, args))

    def _ends_mlp(self, op: Any, args: Any) -> bool:
        """No other product narrows to the model's width, so none does as much for each byte."""
        if op is activated_product:
            return True
        place = _PLACE_OF_WEIGHT.get(getattr(op, "overloadpacket", None))
        return place is not None and args[place].shape[0] > args[place].shape[1] == self._width


class _Keep(_Pass):
    """Stores the kept results, in the first forward pass."""

    def __init__(self, mode: str, width: int, kept: deque[Any], store: Store) -> None:
        super().__init__(mode, width, kept)
        self._store = store

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **kwargs or {})
        if self._is_kept(op, args, kwargs or {}):
            # The compiler may use a product's buffer again.
            safe = tree_map(Tensor.clone, results) if self._ends_mlp(op, args) else results
            self._kept.append(tree_map_only(Tensor, self._store, safe))
        return results


class _Replay(_Pass):
    """Returns them in the same order, when the forward pass is repeated."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_kept(op, args, kwargs):
            return op(*args, **kwargs)
        results = tree_map(lambda x: x() if callable(x) else x, self._kept.popleft())
        return kwargs["out"].copy_(results) if "out" in kwargs else results


def _is_text_attention(q: Tensor, k: Tensor, _v: Tensor, *others: Any) -> bool:
    """Cross-attention is cheap to repeat. It has a mask, or fewer keys than queries."""
    return any(isinstance(x, Tensor) for x in others) or k.shape[2] < q.shape[2]

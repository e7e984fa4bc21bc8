"""Compilation and activation checkpointing, applied to the blocks from outside the model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dsv_train.configs.training_config import TrainerConfig
from dsv_train.training.memory.activation_offload import ActivationOffload
from dsv_train.training.memory.recomputation import recomputed

# Two stages, training and validation, and a few more while dynamo learns which sizes vary.
_GRAPHS_PER_SHAPE = 16
# On a GPU, this fusion never writes a sum that is part of a concatenation. The gradient of a
# block's modulation is one, and would hold stale memory (pytorch/pytorch#193061).
_INDUCTOR_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}
# Quicker exponentials, and short sums such as the probes' as pointwise kernels. Both round
# differently, by far less than fp8 does.
_FP8_OPTIONS = {"use_fast_math": True, "unroll_reductions_threshold": 17}


def wrap_blocks(
    blocks: nn.ModuleList,
    config: TrainerConfig,
    shapes: int,
    recompute: Sequence[str],
    device: torch.device,
) -> None:
    """Replaces `forward` rather than the module, so that parameter names stay as they are.

    recompute: for each block, a value of trainer.recompute other than auto.
    """
    if config.compile:
        limits: Any = torch._dynamo.config
        # Blocks whose adapters are on different layers cannot share a graph.
        kinds = len({tuple(dict(block.named_parameters())) for block in blocks})
        limits.recompile_limit = max(limits.recompile_limit, _GRAPHS_PER_SHAPE * shapes * kinds)
    options = _INDUCTOR_OPTIONS | (_FP8_OPTIONS if config.precision == "fp8" else {})
    offload = ActivationOffload(len(blocks), device) if config.offload_activations else None
    for index, (block, mode) in enumerate(zip(blocks, recompute, strict=True)):
        forward = block.forward
        if config.compile:
            forward = torch.compile(forward, options=options)
        if offload is not None:
            forward = partial(_offloaded, offload, index, forward, mode)
        elif mode != "none":
            forward = partial(recomputed, forward, mode)
        block.forward = forward


def before_backward(outputs: Tensor | tuple[Tensor, ...], call: Callable[[], None]) -> None:
    """Call it, once or more, as the backward pass reaches the block that made these outputs.

    Autograd runs the newest operations first, so all later blocks have finished by then.
    """
    for x in outputs if isinstance(outputs, tuple) else (outputs,):
        if x.requires_grad:
            x.register_hook(lambda _grad: call())


def _offloaded(
    offload: ActivationOffload, block: int, forward: Callable[..., Any], mode: str, *args: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args)
    outputs, fetch = offload.run(block, forward, mode, *args)
    before_backward(outputs, fetch)
    return outputs

"""Sharding weights, gradients and optimiser state with FSDP2."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from dsv_train.parallel.mesh import Mesh


def shard(model: nn.Module, blocks: Iterable[nn.Module], mesh: Mesh, dtype: torch.dtype) -> None:
    """Gradients become the mean over all ranks, data and context alike, reduced in fp32."""
    if mesh.weights is None:
        return
    # Casting the inputs would round times and RoPE tables to bf16.
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh.weights, mp_policy=policy)


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, which leaves the outermost weights gathered."""
    if isinstance(model, FSDPModule):
        model.reshard()


@torch.no_grad()
def fill(parameter: Tensor, value: Tensor) -> None:
    """Set a parameter, sharded or not, from a whole value that every rank has."""
    if isinstance(parameter, DTensor):
        mesh, placements = parameter.device_mesh, parameter.placements
        value = distribute_tensor(value, mesh, placements, src_data_rank=None)
    parameter.copy_(value)


def local(x: Tensor) -> Tensor:
    """This rank's shard."""
    return x.to_local() if isinstance(x, DTensor) else x


def whole(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x

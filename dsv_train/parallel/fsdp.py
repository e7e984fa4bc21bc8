"""Sharding weights, gradients and optimiser state with FSDP2."""

import math
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from dsv_train.parallel.mesh import Mesh
from dsv_train.parallel.ranks import RankGroup


def shard(model: nn.Module, blocks: Iterable[nn.Module], mesh: Mesh, dtype: torch.dtype) -> None:
    """Gradients become the mean over all ranks, data and context alike, reduced in fp32."""
    if mesh.weights is None:
        return
    # It warns of writes into the model's output, which nothing makes.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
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
    """All shards joined, without a gradient. Every rank must ask."""
    if not isinstance(x, DTensor):
        return x
    if not x.placements[-1].is_shard(0):
        return x.full_tensor().detach()
    # `full_tensor` gathers with a call that gloo has for CPU tensors only, and gloo is what joins
    # ranks that share a GPU.
    ranks = RankGroup(x.device_mesh.get_group(x.device_mesh.ndim - 1))
    shard = x.to_local().detach()
    padded = shard.new_zeros(math.ceil(len(x) / ranks.size), *x.shape[1:])
    padded[: len(shard)] = shard
    return ranks.stack(padded).flatten(0, 1)[: len(x)]

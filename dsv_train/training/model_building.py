"""Builds the model that the config names, and checks that it fits the data."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from dsv_train.attention.block_attention import BlockAttention
from dsv_train.configs.schema import Config
from dsv_train.data import LatentCache
from dsv_train.errors import UserError
from dsv_train.models.diffusers_model import DiffusersModel
from dsv_train.models.dit import DiT
from dsv_train.models.lora import adapted_layers
from dsv_train.models.model_config import ModelConfig
from dsv_train.models.pretrained import Pretrained, find_architecture
from dsv_train.parallel.fsdp import fill, shard
from dsv_train.parallel.mesh import Mesh
from dsv_train.training.block_wrapping import wrap_blocks
from dsv_train.training.memory.frozen_base import FrozenBase

Model = DiT | DiffusersModel


class DataShape(Protocol):
    """What the model must know of the data. A latent cache is one."""

    @property
    def latent_channels(self) -> int: ...

    @property
    def text_dim(self) -> int: ...

    @property
    def shapes(self) -> Sequence[tuple[int, int, int]]: ...


def check_trainable(config: Config) -> None:
    """Refuse keys that do not suit the model, before any data is encoded for them."""
    model = config.model
    if config.data.first_frame and not model.pretrained:
        raise UserError("data.first_frame=true needs an image-to-video model. Leave the key out.")
    if model.boundary is not None and model.expert is None:
        raise UserError(
            f"model.pretrained={model.pretrained} has two transformers, and a run trains one of "
            "them. Set model.expert=high_noise or model.expert=low_noise."
        )
    if model.expert is not None and not (model.pretrained and model.boundary):
        raise UserError(
            f"model.expert={model.expert} needs a pipeline with two transformers. Leave the key "
            "out, or set model.boundary if model.pretrained is one expert alone."
        )
    if model.pretrained and model.lora_layers:
        adapted_layers(find_architecture(model).parameter_shapes(), model)
    share = config.objective.first_frame_share
    if share and not (model.pretrained and find_architecture(model).time_per_token):
        raise UserError(
            f"objective.first_frame_share={share} needs a model that takes a timestep for each "
            "token. Set it to 0."
        )


def build_model(
    config: Config,
    mesh: Mesh,
    data: DataShape,
    attention: Sequence[BlockAttention],
    dtype: torch.dtype,
    recompute: Sequence[str],
    backward: bool = True,
) -> Model:
    """With its first weights. No rank ever holds more of them than its shard and one tensor."""
    model = empty_model(config, data, dtype)
    if not backward and mesh.weights is None:
        # Autocast would round them in every pass, and two experts of 14B fit one GPU only so.
        for layer in model.blocks.modules():
            if isinstance(layer, nn.Linear):
                layer.to(dtype)
    model.set_attention(attention)
    trainer = config.trainer
    if trainer.precision == "fp8" and backward:
        from dsv_train.training.memory.fp8_products import multiply_in_fp8  # torchao is optional.

        multiply_in_fp8(model.blocks)
    base = None
    if isinstance(model, DiffusersModel) and (trainer.fp8_base or trainer.offload_weights):
        base = FrozenBase(model, trainer)
    wrap_blocks(model.blocks, trainer, len(data.shapes), recompute, mesh.device)
    shard(model, model.blocks, mesh, dtype, *model.kept_in_float32())
    model.to_empty(device=mesh.device)
    generator = torch.Generator(mesh.device).manual_seed(config.run.seed)
    for parameter, value in model.initial_weights(generator):
        fill(parameter, value)
    if base is not None:
        base.load(mesh.device, dtype)
    if isinstance(model, DiffusersModel) and isinstance(data, LatentCache):
        model.empty_prompt = data.empty_text().to(mesh.device, torch.float32)
    return model


def empty_model(config: Config, data: DataShape, dtype: torch.dtype) -> Model:
    """On the meta device."""
    pretrained = _open_pretrained(config.model, data)
    if isinstance(data, LatentCache):
        _check_first_frames(pretrained, data)
    with torch.device("meta"):
        return (
            DiT(config.model, data.latent_channels, data.text_dim)
            if pretrained is None
            else pretrained.architecture.MODEL(config.model, pretrained, dtype)
        )


def trained_parameters(model: nn.Module) -> dict[str, Tensor]:
    """By name: all of them, or only LoRA's."""
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def _open_pretrained(config: ModelConfig, data: DataShape) -> Pretrained | None:
    if config.pretrained is None:
        return None
    pretrained = Pretrained(config)
    architecture = pretrained.architecture
    for key, value in architecture.shape.items():
        if getattr(config, key) != value:
            raise UserError(
                f"model.{key}={getattr(config, key)} does not fit model.pretrained="
                f"{pretrained.name}, which has {value}. Name the model that the run was made for."
            )
    _check_size(pretrained, "data.vae", data.latent_channels, architecture.latent_channels)
    _check_size(pretrained, "data.text_encoder", data.text_dim, architecture.text_dim)
    return pretrained


def _check_first_frames(pretrained: Pretrained | None, cache: LatentCache) -> None:
    """A cache that is used without its videos may have been prepared for another model."""
    spec = cache.description.get("first_frame")
    if bool(pretrained and pretrained.architecture.takes_first_frame) != bool(spec):
        raise UserError(
            f"The cache {cache.folder} was prepared {'with' if spec else 'without'} first frames, "
            f"and this is {'not ' * bool(spec)}an image-to-video model. Leave data.first_frame "
            "out, and set data.path to the videos, so that they are prepared again."
        )
    if pretrained and spec:
        wanted = pretrained.architecture.image_dim or 0
        _check_size(pretrained, "data.image_encoder", spec.get("dim", 0), wanted)


def _check_size(pretrained: Pretrained, key: str, size: int, wanted: int) -> None:
    if size != wanted:
        raise UserError(
            f"{key} gives {size} channels, and model.pretrained={pretrained.name} takes {wanted}. "
            f"Set {key} to the pipeline that this model is from."
        )

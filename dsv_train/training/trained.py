"""A saved model, made ready to sample at some size on some ranks."""

import json
import math
from dataclasses import dataclass, replace
from typing import Any

from dsv_train.configs.sample import SampleConfig
from dsv_train.configs.schema import Config
from dsv_train.data import DataConfig
from dsv_train.data.codec import check_sizes, latent_shape
from dsv_train.data.config import Size
from dsv_train.data.shards import digest
from dsv_train.errors import UserError
from dsv_train.parallel.mesh import Mesh
from dsv_train.sparsity.config import AttentionConfig
from dsv_train.training.checkpoint import Checkpoint
from dsv_train.training.trainer import Trainer, build_trainer


@dataclass(frozen=True)
class SampledShape:
    latent_channels: int
    text_dim: int
    shapes: list[tuple[int, int, int]]


def sampled_shape(config: SampleConfig, source: Checkpoint) -> SampledShape:
    codec: dict[str, Any] = source.data["codec"]
    largest = Size(*max(source.data["buckets"], key=math.prod))
    size = Size(*(getattr(config, key) or value for key, value in largest._asdict().items()))
    model = source.config.model
    try:
        check_sizes(DataConfig(**size._asdict()), codec, model.patch)
    except UserError as error:
        raise UserError(str(error).replace("data.", "sample.")) from None
    shape = latent_shape(codec, size)
    try:
        model.token_grid(shape)
    except UserError:
        raise UserError(
            f"The model's learned positions cover {model.max_positions} tokens along an axis, too "
            f"few for {size}. Lower sample.frames, sample.height or sample.width."
        ) from None
    return SampledShape(codec["channels"], source.data["text_encoder"]["dim"], [shape])


def load_trained(config: Config, source: Checkpoint, shape: SampledShape, mesh: Mesh) -> Trainer:
    """The source's model and stages. `config` gives the layout, and may ask for other attention."""
    saved = source.config
    passes = replace(
        saved.trainer,
        global_batch=mesh.data_ranks,
        micro_batch=1,
        ema_decay=0,
        recompute="none",
        precision=config.trainer.precision,
        compile=config.trainer.compile,
    )
    attention = sampling_attention(config.attention, saved.attention)
    ours = replace(saved, trainer=passes, attention=attention, parallel=config.parallel)
    trainer = build_trainer(ours, mesh, shape)
    trainer.optimizer.state.clear()
    source.load(weight_part(config.sample, source), dict(trainer.model.named_parameters()))
    stages, observer = trainer.attention.stages, trainer.attention.observer
    if observer is not None:
        source.load("predictors", observer.predictors.tensors())
        observer.refresh()
        stages.load_json(source.state["blocks"], source.state.get("guard"))
    stages.advance(source.step + 1)
    return trainer


def sampling_attention(asked: AttentionConfig, trained: AttentionConfig) -> AttentionConfig:
    """As trained, but for a kind, density or dispatch that was asked for."""
    if asked.kind != "dsv":
        return replace(asked, warmup_steps=0)
    if asked.density is not None and trained.kind == "dense":
        raise UserError(
            f"attention.density={asked.density} needs predictors, and this model was trained with "
            "attention=dense. Leave it out, or add attention=pooled or attention=window."
        )
    dispatch = "always" if asked.dispatch == "always" else trained.dispatch
    return replace(trained, density=asked.density or trained.density, dispatch=dispatch)


def weight_part(config: SampleConfig, source: Checkpoint) -> str:
    """A run that kept no average has only its training weights."""
    return config.weights if config.weights in source.parts else "model"


def fingerprint(config: Config, source: Checkpoint) -> str:
    """Of all that decides what a prompt and a seed give."""
    unplaced = replace(config.sample, source=None, dir=None)
    sample = replace(unplaced, prompt=None, prompts=None, videos=1, seed=0)
    attention = sampling_attention(config.attention, source.config.attention)
    return digest(json.dumps(source.state, sort_keys=True), sample, attention)

"""From a checkpoint into a trainer, whose layout and attention may be other than the saved ones."""

import logging
from collections.abc import Mapping

from torch import Tensor

from dsv_train.errors import UserError
from dsv_train.models.diffusers_model import DiffusersModel
from dsv_train.models.pretrained import Pretrained
from dsv_train.models.weight_files import find_misfit
from dsv_train.parallel.fsdp import fill, float32_like, local, whole
from dsv_train.training.checkpoint.exported import Export
from dsv_train.training.checkpoint.snapshot import live_tensors
from dsv_train.training.checkpoint.stored import Checkpoint
from dsv_train.training.lora_start import add_fixed
from dsv_train.training.model_building import Model
from dsv_train.training.optimizer import is_quantised
from dsv_train.training.trainer import Trainer

logger = logging.getLogger(__name__)

# A block's stage and profile were measured with these, and say nothing about other values.
_SELECTION_KEYS = ("kind", "group_size", "tile_size", "probes", "keep_own", "rank")
_POSITION_TABLES = "positions.tables"
_MOMENTS_AT_ONCE = 32


def restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Go on from the checkpoint's step."""
    take_base(trainer.model, checkpoint)
    live, state = live_tensors(trainer), checkpoint.state
    saved = checkpoint.config.optimizer.kind
    if saved.removesuffix("8bit") != trainer.config.optimizer.kind.removesuffix("8bit"):
        raise UserError(
            f"{checkpoint.path} holds the state of optimizer.kind={saved}. Set that to go on, or "
            "start a new run from its weights with checkpoint.start_from."
        )
    _load(checkpoint, "model", live["model"])
    _load(checkpoint, "optimizer", live["optimizer"])
    if "ema" in live:
        _load(checkpoint, "ema" if "ema" in checkpoint.parts else "model", live["ema"])
    trainer.step, trainer.position = checkpoint.step, state["position"]

    _load_predictors(trainer, checkpoint)
    attention, before = trainer.attention, checkpoint.config.attention
    if all(getattr(before, key) == getattr(attention.config, key) for key in _SELECTION_KEYS):
        attention.stages.load_json(state["blocks"], state["guard"])
        if attention.planning is not None:
            attention.planning.load_json(state["plan"])
    elif attention.config.kind == "dsv":
        logger.info("The attention has changed, so each block is dense until it is profiled anew.")


def take_weights(trainer: Trainer, checkpoint: Checkpoint, part: str) -> None:
    """Stay at step 0, but with the checkpoint's predictors and its `model` or `ema` weights."""
    take_base(trainer.model, checkpoint)
    live = live_tensors(trainer)
    for own in ("model", "ema"):
        if own in live:
            weights = dict(live[own])
            if _POSITION_TABLES in weights:
                _load_positions(checkpoint, part, weights.pop(_POSITION_TABLES))
            _load(checkpoint, part, weights)
    _load_predictors(trainer, checkpoint)


def take_base(model: Model, source: Checkpoint | Export) -> None:
    """Make the frozen weights those on which the source's LoRA was trained."""
    if isinstance(model, DiffusersModel) and model.config.lora_rank:
        check_base(model.pretrained, source)
        add_fixed(model, source.fixed_update())


def check_base(pretrained: Pretrained, source: Checkpoint | Export) -> None:
    if pretrained.id != source.state.get("pretrained", {}).get("id"):
        raise UserError(
            f"{source.path} holds a LoRA of other weights than those now in model.pretrained="
            f"{pretrained.name}. Set it to the model that the LoRA was trained on."
        )


def _load(checkpoint: Checkpoint, part: str, targets: Mapping[str, Tensor]) -> None:
    if misfit := _misfit(checkpoint, part, targets):
        raise UserError(
            f"{checkpoint.path} does not fit this model: {misfit}. Use the model and the encoders "
            "that it was trained with."
        )
    quantised = [name for name, x in targets.items() if is_quantised(x)]
    checkpoint.load(part, {name: targets[name] for name in targets.keys() - quantised})
    # A few at a time, since all of them may not fit in float32.
    for first in range(0, len(quantised), _MOMENTS_AT_ONCE):
        names = quantised[first : first + _MOMENTS_AT_ONCE]
        moments = {name: float32_like(targets[name]) for name in names}
        checkpoint.load(part, moments)
        for name, moment in moments.items():
            local(targets[name]).copy_(local(moment))


def _load_predictors(trainer: Trainer, checkpoint: Checkpoint) -> None:
    observer = trainer.attention.observer
    if observer is None:
        return
    if _misfit(checkpoint, "predictors", observer.predictors.tensors()):
        logger.info("The checkpoint has no predictors of this size, so they start untrained.")
        return
    checkpoint.load("predictors", observer.predictors.tensors())
    observer.refresh()


def _load_positions(checkpoint: Checkpoint, part: str, tables: Tensor) -> None:
    """Larger clips may need longer tables. The added rows keep their initial values."""
    layout = {_POSITION_TABLES: checkpoint.layout(part)[_POSITION_TABLES]}
    (saved,) = checkpoint.read(part, layout).values()
    value, rows = whole(tables.detach()).clone(), min(saved.shape[1], tables.shape[1])
    value[:, :rows] = saved[:, :rows]
    fill(tables, value)


def _misfit(checkpoint: Checkpoint, part: str, targets: Mapping[str, Tensor]) -> str | None:
    return find_misfit({name: x.shape for name, x in checkpoint.layout(part).items()}, targets)

"""Compare a checkpoint with the run that continues it, and refuse changes that cannot apply."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from dsv_train.configs.schema import Config
from dsv_train.data import LatentCache
from dsv_train.data.cache.cache_keys import Recipe
from dsv_train.data.cache.inventory import list_clips
from dsv_train.data.cache.standalone import (
    ROW_OPTIONS,
    open_for_run,
    settings,
    source_of,
    stored_settings,
    without_shares,
)
from dsv_train.errors import UserError
from dsv_train.models.pretrained import Pretrained
from dsv_train.sampling.defaults import with_defaults
from dsv_train.training.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_ENCODERS = {
    "codec": "data.vae",
    "text_encoder": "data.text_encoder",
    "first_frame": "data.image_encoder",
}
# Files may move, so these are judged by what they lead to.
_LOCATIONS = ("vae", "text_encoder", "image_encoder", "validation_path")


class Change(NamedTuple):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = (json.dumps(x, ensure_ascii=False) for x in (self.before, self.after))
        return f"  {self.key}: {before} -> {after}"


def config_changes(before: Config, after: Config) -> list[Change]:
    changes = _differences(asdict(before), asdict(after), "")
    return [change for change in changes if not change.key.startswith("presets.")]


def check_resume(config: Config, checkpoint: Checkpoint) -> None:
    """Refuse what cannot be carried over, before anything rebuilds the cache for it."""
    before = checkpoint.config
    changes = config_changes(before, config)
    refused = _model_changes(changes, checkpoint) + [c for c in changes if c.key == "run.seed"]
    refused += _data_changes(config, checkpoint)
    if refused:
        raise _refusal(config, checkpoint, refused)
    changes = config_changes(_settled(before, checkpoint), _settled(config, checkpoint))
    # A run keeps the frame rate that it began with, so a new default has no effect on it.
    if changes := [change for change in changes if change.key != "data.default_fps"]:
        logger.info("Changed since step %d:\n%s", checkpoint.step, _listed(changes))
    if config.optimizer.schedule != "constant" and config.trainer.steps != before.trainer.steps:
        logger.warning(
            "The learning rate decays towards trainer.steps, so it jumps to a new curve here."
        )


def check_start(config: Config, checkpoint: Checkpoint) -> None:
    """For a new run that starts from another's checkpoint."""
    start = config.checkpoint
    changes = config_changes(checkpoint.config, config)
    free = () if start.carry == "all" else ("model.max_positions",)
    if refused := [c for c in _model_changes(changes, checkpoint) if c.key not in free]:
        raise UserError(
            f"checkpoint.start_from={start.start_from} is of another model:\n{_listed(refused)}\n"
            "Set these keys to the values on the left."
        )
    if start.carry == "ema" and "ema" not in checkpoint.parts:
        raise UserError(
            f"checkpoint.carry=ema, but {checkpoint.path} was trained with trainer.ema_decay=0. "
            "Set checkpoint.carry=weights."
        )
    if start.carry == "all" and "optimizer" not in checkpoint.parts:
        raise UserError(
            f"checkpoint.carry=all, but {checkpoint.path} holds adapters without the optimizer's "
            "state. Set checkpoint.carry=weights."
        )
    if start.carry == "all" and config.trainer.steps <= checkpoint.step:
        raise UserError(
            f"trainer.steps={config.trainer.steps} leaves nothing to do: with checkpoint.carry=all "
            f"it counts the {checkpoint.step} steps of {checkpoint.path} too. Raise it."
        )
    logger.info("Differences from %s:\n%s", checkpoint.path, _listed(changes))


def check_cache(config: Config, checkpoint: Checkpoint, cache: LatentCache, resumed: bool) -> None:
    """Check for the changes that show only once the cache is open."""
    before, saved = checkpoint.config, checkpoint.data
    encoders = _encoder_changes(saved, cache.description)
    other_clips = cache.fingerprint != saved["fingerprint"]
    if resumed and encoders:
        raise _refusal(config, checkpoint, encoders)
    source = cache.description["source"]
    if resumed and other_clips and not _is_same_dataset(config, checkpoint, source):
        raise _refusal(config, checkpoint, [_other_source(saved, source)])
    remade = _setting_changes(checkpoint, stored_settings(cache.description))
    if resumed and remade and config.data.source is None:  # Otherwise its keys have been checked.
        named = [change._replace(key=f"{change.key} (of the cache)") for change in remade]
        raise _refusal(config, checkpoint, named)
    if encoders:
        logger.warning("The weights were trained with other encoders:\n%s", _listed(encoders))
    if not resumed and config.checkpoint.carry != "all":
        return
    if other_clips:
        weights = " or their weights" * bool(config.data.datasets)
        cause = f"The training clips{weights} are not those of the checkpoint"
    elif config.run.seed != before.run.seed:
        cause = "run.seed has changed"
    elif len(cache.shapes) > 1 and config.trainer.global_batch != before.trainer.global_batch:
        cause = "trainer.global_batch has changed and the clips are in several buckets"
    else:
        return
    logger.warning("%s, so the order is new: in this epoch some repeat or are left out.", cause)


def _settled(config: Config, checkpoint: Checkpoint) -> Config:
    """A sampling key that is left out is no change from one that spells out its default."""
    return replace(config, sample=with_defaults(config.sample, config, checkpoint.data))


def _model_changes(changes: list[Change], checkpoint: Checkpoint) -> list[Change]:
    def has_only_moved(change: Change) -> bool:
        if change.key != "model.pretrained" or None in (change.before, change.after):
            return False
        moved = replace(checkpoint.config.model, pretrained=change.after)
        return bool(Pretrained(moved).id == checkpoint.state["pretrained"]["id"])

    return [c for c in changes if c.key.startswith("model.") and not has_only_moved(c)]


def _data_changes(config: Config, checkpoint: Checkpoint) -> list[Change]:
    data, saved, cache = config.data, checkpoint.data, None
    with suppress(UserError):
        cache = open_for_run(Path(data.cache or "").expanduser(), saved)
    if data.source is None and cache is not None and cache.description["source"]:
        return []  # The cache is used as it is, so `check_cache` can still refuse it.
    if changes := _setting_changes(checkpoint, settings(data)):
        return changes
    if not _may_be_same_clips(config, checkpoint, cache):
        return [_other_source(saved, source_of(data))]
    recipe = Recipe.of(data, saved)
    return _encoder_changes(saved, {kind: getattr(recipe, kind) for kind in _ENCODERS})


def _setting_changes(checkpoint: Checkpoint, now: dict[str, Any]) -> list[Change]:
    saved, before = checkpoint.data, checkpoint.config.data
    # A cache keeps its first settings while other values give the same clips, so the run's own
    # values are accepted too, unless it used its cache alone and they are only defaults.
    used_alone = before.source is None and saved["source"]
    made_with = without_shares(stored_settings(saved))
    own = made_with if used_alone else made_with | without_shares(settings(before))
    return [
        change
        for change in _differences(made_with, without_shares(now), "data.")
        if (key := change.key.removeprefix("data.")) not in _LOCATIONS and change.after != own[key]
    ]


def _is_same_dataset(config: Config, checkpoint: Checkpoint, source: list[str]) -> bool:
    """Whether it is in the same place. Its clips may have been edited there."""
    same_path = config.data.source and config.data.source == checkpoint.config.data.source
    return same_path or source[-1:] == checkpoint.data["source"][-1:]


def _may_be_same_clips(config: Config, checkpoint: Checkpoint, cache: LatentCache | None) -> bool:
    """A dataset that has moved still lists all the names that the run's cache holds."""
    data, saved = config.data, checkpoint.data
    if _is_same_dataset(config, checkpoint, source_of(data)):
        return True
    if data.source is None or not saved["source"]:
        return False  # One of the two is the built-in clips.
    if cache is None or cache.fingerprint != saved["fingerprint"]:
        return True
    items = list_clips(data, row_options=stored_settings(saved)[ROW_OPTIONS])
    names = {(item.dataset, item.record.name) for item in items}
    return all((cache.mix.datasets[n], cache.name(n)) in names for n in cache.train_clips.tolist())


def _other_source(saved: dict[str, Any], source: list[str]) -> Change:
    before, after = (paths[0] if paths else None for paths in (saved["source"], source))
    return Change("data.path (other clips)", before, after)


def _encoder_changes(before: dict[str, Any], after: dict[str, Any]) -> list[Change]:
    return [
        Change(f"{key} (its id)", before[kind]["id"], after[kind]["id"])
        for kind, key in _ENCODERS.items()
        if before.get(kind) and after.get(kind) and before[kind]["id"] != after[kind]["id"]
    ]


def _differences(before: dict[str, Any], after: dict[str, Any], prefix: str) -> Iterator[Change]:
    for key, value in after.items():
        if isinstance(value, dict):
            yield from _differences(before[key], value, f"{prefix}{key}.")
        elif before.get(key, value) != value:
            yield Change(prefix + key, before[key], value)


def _refusal(config: Config, checkpoint: Checkpoint, changes: list[Change]) -> UserError:
    fix = "Undo them to resume, or set run.dir to a new folder."
    if all(c.key == "model.max_positions" for c in changes if c.key.startswith("model.")):
        fix += f" There, checkpoint.start_from={config.run.dir} starts from this run's weights."
    return UserError(
        f"run.dir={config.run.dir} holds a run at step {checkpoint.step}, which cannot go on with "
        f"these changes:\n{_listed(changes)}\n{fix}"
    )


def _listed(changes: list[Change]) -> str:
    return "\n".join(map(str, changes))

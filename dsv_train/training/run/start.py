"""Where a run starts: at its own newest valid checkpoint, another run's, a LoRA, or nothing."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dsv_train.configs.saved_settings import CONFIG
from dsv_train.configs.schema import Config
from dsv_train.data.cache import run_split
from dsv_train.data.cache.latent_cache import LatentCache, Split
from dsv_train.errors import UserError, writing_to
from dsv_train.peers import Peers, world_size
from dsv_train.training.checkpoint import Checkpoint, folders, list_checkpoints, open_checkpoint
from dsv_train.training.checkpoint.loading import restore, take_weights
from dsv_train.training.checkpoint.retention import mark_milestones
from dsv_train.training.checkpoint.stored import PARTS
from dsv_train.training.lora_start import check_lora, find_lora, load_lora, with_rank
from dsv_train.training.model_building import check_trainable
from dsv_train.training.run import resume_checks as changes
from dsv_train.training.run.earlier import keep_earlier
from dsv_train.training.run.metric_rows import METRICS, copy_rows, origin_of_step
from dsv_train.training.run.phases import phase
from dsv_train.training.run.run_folder import has_other_config, write_config
from dsv_train.training.run.settling import check_lora_trains, follow_checkpoint
from dsv_train.training.run.tensorboard_log import TENSORBOARD
from dsv_train.training.run.wandb_log import WANDB_ID
from dsv_train.training.saved_model import open_saved
from dsv_train.training.trainer import Trainer

logger = logging.getLogger(__name__)

_WEIGHT_PARTS = {"weights": "model", "ema": "ema"}


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None = None
    resumed: bool = False  # Whether the checkpoint is the run's own.
    continued: Checkpoint | None = None  # The same one, if the run goes on counting its steps.
    unfinished_row: dict[str, float] | None = None  # Of a step whose validation was cut short.
    lora: Path | None = None  # A file to start from, in place of a checkpoint.

    @property
    def state(self) -> dict[str, Any]:
        """Of the run's own checkpoint, if it has one."""
        return self.checkpoint.state if self.checkpoint and self.resumed else {}

    @property
    def is_trained(self) -> bool:
        """Whether the first weights differ from the initial or pretrained ones."""
        return self.checkpoint.has_trained_weights if self.checkpoint else self.lora is not None


def check_keys(config: Config) -> None:
    """Values that other commands can use together, but training cannot."""
    data = config.data
    if Path(data.cache or "").expanduser().resolve() == Path(config.run.dir).resolve():
        raise UserError(
            f"data.cache={data.cache} is also run.dir. Give the cache a folder of its own, or "
            "leave the key out to keep it inside the run's."
        )
    if config.run.tensorboard and not find_spec("tensorboard"):
        raise UserError(
            "run.tensorboard=true needs TensorBoard, which is not installed. Run "
            "`pip install tensorboard`, or set run.tensorboard=false."
        )
    if config.trainer.cuda_graphs and world_size() > 1:
        raise UserError(
            f"trainer.cuda_graphs=true works on one rank, and this run has {world_size()}. "
            "Set trainer.cuda_graphs=false."
        )
    check_trainable(config)


def find_start(config: Config, peers: Peers, holds: ExitStack) -> tuple[Config, Start]:
    """Changes nothing on the disk. Returns the config with the keys that follow the checkpoint.

    holds: keeps another run from deleting the checkpoint that this one starts from.
    """
    resumes = peers.first(lambda: list_checkpoints(Path(config.run.dir)))
    with phase("Verifying the checkpoint's checksums"):
        start = _own_start(config, peers) if resumes else _other_start(config, peers, holds)
    checkpoint = start.checkpoint
    if (lora := start.lora) is not None:
        config = with_rank(config, peers.first(lambda: check_lora(config, lora)))
    elif start.resumed and checkpoint is not None and checkpoint.config.checkpoint.start_from:
        # The same command must resume a run whose rank its LoRA has raised.
        config = with_rank(config, checkpoint.config.model.lora_rank)
    config = follow_checkpoint(config, start.continued)
    if checkpoint is not None:
        check = changes.check_resume if start.resumed else changes.check_start
        peers.first(lambda: check(config, checkpoint))
    check_lora_trains(config, start.is_trained)
    return config, start


def _own_start(config: Config, peers: Peers) -> Start:
    run_dir = Path(config.run.dir)
    own = open_checkpoint(run_dir, peers=peers)
    if config.checkpoint.start_from not in (None, own.config.checkpoint.start_from):
        logger.info("checkpoint.start_from is ignored, as run.dir has checkpoints of its own.")
    row = own.state["unfinished_row"]
    if row is None or peers.first(lambda: origin_of_step(run_dir / METRICS, own.step)):
        return Start(own, resumed=True, continued=own)
    return Start(own, True, own, {key: float("nan") if x is None else x for key, x in row.items()})


def _other_start(config: Config, peers: Peers, holds: ExitStack) -> Start:
    source = config.checkpoint.start_from
    if source is None:
        if config.checkpoint.carry != "weights":
            raise UserError(
                f"checkpoint.carry={config.checkpoint.carry} has no run to take from. Set "
                "checkpoint.start_from, or leave the key out."
            )
        return Start()
    if lora := peers.first(lambda: find_lora(config)):
        return Start(lora=lora)
    part = _WEIGHT_PARTS.get(config.checkpoint.carry)
    parts = PARTS if part is None else (part, "predictors", "fixed")
    refusal = f"checkpoint.start_from={source} cannot be used."
    checkpoint = open_saved(source, refusal, holds, parts, peers)
    return Start(checkpoint, continued=checkpoint if part is None else None)


def settle_clips(config: Config, start: Start, cache: LatentCache, peers: Peers) -> None:
    """Give `cache` the run's own split, check it against the checkpoint, and record the split."""
    run_dir, history = Path(config.run.dir), None

    def continued_split() -> Split | None:
        nonlocal history
        if start.continued:
            history = run_split.read_history(start.continued.run_dir, cache, start.continued.data)
        return None if history is None else run_split.continued_split(cache, history)

    def check_and_record() -> None:
        if start.checkpoint:
            changes.check_cache(config, start.checkpoint, cache, start.resumed)
        with writing_to("run.dir", run_dir):
            run_split.write_history(run_dir, cache, history)
        if cache.folder.resolve().is_relative_to(run_dir.resolve()):  # Not a shared cache.
            with suppress(OSError):  # The cache may be read-only, and the run does not need this.
                cache.publish_split()

    if (split := peers.first(continued_split)) is not None:
        cache.use_split(split)
    peers.first(check_and_record)


def load_start(trainer: Trainer, start: Start) -> None:
    if start.lora is not None:
        load_lora(trainer, start.lora)
        logger.info("Started from the LoRA in %s.", start.lora)
    if start.checkpoint is None:
        return
    carry, path = trainer.config.checkpoint.carry, start.checkpoint.path
    if start.continued:
        restore(trainer, start.checkpoint)
    else:
        take_weights(trainer, start.checkpoint, _WEIGHT_PARTS[carry])
    if start.resumed:
        logger.info("Resumed from %s.", path)
    else:
        logger.info("Started from %s, with checkpoint.carry=%s.", path, carry)


def ready_folder(config: Config, start: Start) -> None:
    """For the first rank, once nothing can refuse the run any more."""
    run_dir, checkpoint = Path(config.run.dir), start.continued
    with writing_to("run.dir", run_dir):
        folders.clear_drafts(run_dir)
        replaced = [CONFIG] if has_other_config(config, start.resumed) else []
        if not start.resumed:
            replaced += WANDB_ID, TENSORBOARD  # Or the new curves would overlay the old ones.
        keep_earlier(run_dir, start.state.get("step", 0), replaced)
        write_config(config)
        if checkpoint and start.resumed:
            mark_milestones(run_dir, config.checkpoint)
            # Those after the newest valid one are damaged.
            for path in list_checkpoints(run_dir):
                if path > checkpoint.path:
                    logger.warning("Moved %s to %s.", path, folders.set_aside(run_dir, path))
        elif checkpoint:
            copy_rows(checkpoint.run_dir / METRICS, run_dir / METRICS, checkpoint.step)

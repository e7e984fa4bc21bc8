"""Logging to wandb, from a thread: whether it fails or hangs, training goes on."""

import logging
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from dsv_train.configs.schema import Config
from dsv_train.training.run_dir import replace_file

logger = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 60
_GOES_ON = "Training is not affected, and metrics.jsonl has every row."


@contextmanager
def wandb_log(config: Config) -> Iterator[Callable[[dict[str, float]], None]]:
    if config.wandb.mode == "disabled":
        yield lambda row: None
        return
    rows: SimpleQueue[dict[str, float] | None] = SimpleQueue()
    sender = threading.Thread(target=_send, args=(config, rows), name="wandb", daemon=True)
    sender.start()
    try:
        yield lambda row: rows.put(row) if sender.is_alive() else None
    finally:
        rows.put(None)
        sender.join(_SECONDS_TO_FINISH)
        if sender.is_alive():
            logger.warning("wandb did not finish in time. `wandb sync` uploads what it lacks.")


def _send(config: Config, rows: SimpleQueue[dict[str, float] | None]) -> None:
    try:
        run = _open_run(config)
        # wandb drops rows whose own step goes backwards, as it does after a resume.
        run.define_metric("*", step_metric="step")
        failed = False
        for row in iter(rows.get, None):
            try:
                run.log(row)
            except Exception as error:
                if not failed:
                    logger.warning("wandb refused step %d: %s. %s", row["step"], error, _GOES_ON)
                failed = True
        run.finish()
    except Exception as error:
        logger.warning("wandb failed: %s. %s", error, _GOES_ON)


def _open_run(config: Config) -> Any:
    import wandb

    run_dir = Path(config.run.dir)

    def init(online: bool) -> Any:
        options: dict[str, Any] = {"quiet": True, "silent": not online}
        if "finish_timeout" in getattr(wandb.Settings, "model_fields", ()):
            # Or wandb's own exit hook waits for ever for a network that is down.
            options["finish_timeout"] = _SECONDS_TO_FINISH / 2
        return wandb.init(
            project=config.wandb.project,
            entity=config.wandb.entity,
            name=config.wandb.name or run_dir.resolve().name,
            id=_run_id(run_dir),
            resume="allow" if online else None,
            dir=run_dir,
            mode="online" if online else "offline",
            config=asdict(config),
            allow_val_change=True,
            settings=wandb.Settings(**options),
        )

    if config.wandb.mode == "online":
        try:
            if wandb.login(prompt=False, verify=False):
                return init(online=True)
            cause = "No wandb key was found (`wandb login` stores one)"
        except Exception as error:
            cause = f"wandb cannot be reached ({error})"
        logger.info(
            "%s, so the run is logged offline in %s. Upload it with `wandb sync`.",
            cause,
            run_dir / "wandb",
        )
    return init(online=False)


def _run_id(run_dir: Path) -> str:
    path = run_dir / "wandb_id.txt"
    if not path.exists():
        replace_file(path, uuid.uuid4().hex[:12].encode())
    return path.read_text().strip()

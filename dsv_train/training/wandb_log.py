"""Logging to wandb, offline where there is no key."""

import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from dsv_train.configs.schema import Config

logger = logging.getLogger(__name__)


@contextmanager
def wandb_log(config: Config) -> Iterator[Callable[[dict[str, float]], None]]:
    mode, run_dir = config.wandb.mode, Path(config.run.dir)
    if mode == "disabled":
        yield lambda row: None
        return
    import wandb

    if mode == "online" and not wandb.login(prompt=False, verify=False):
        mode = "offline"
        logger.info(
            "No wandb key was found, so the run is logged offline in %s. Upload it with "
            "`wandb sync`, or run `wandb login` first to log online.",
            run_dir / "wandb",
        )
    run = wandb.init(
        project=config.wandb.project,
        entity=config.wandb.entity,
        name=config.wandb.name or run_dir.resolve().name,
        id=_run_id(run_dir),
        resume="allow" if mode == "online" else None,
        dir=run_dir,
        mode="online" if mode == "online" else "offline",
        config=asdict(config),
        settings=wandb.Settings(quiet=True, silent=mode == "offline"),
    )
    # wandb drops rows whose own step goes backwards, as it does after a resume.
    run.define_metric("*", step_metric="step")
    with run:
        yield run.log


def _run_id(run_dir: Path) -> str:
    path = run_dir / "wandb_id.txt"
    if not path.exists():
        path.write_text(uuid.uuid4().hex[:12])
    return path.read_text().strip()

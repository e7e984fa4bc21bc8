"""Logging to wandb, from a thread: whether it fails or hangs, training continues."""

import logging
import math
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from dsv_train import storage
from dsv_train.configs.schema import Config
from dsv_train.sampling.sample_folder import read_manifest

logger = logging.getLogger(__name__)

WANDB_ID = "wandb_id.txt"
# wandb allows its service 30 s, which a cold disk can exceed. The whole run would go unlogged.
_SECONDS_TO_START = 600
_SECONDS_TO_FINISH = 60
_GOES_ON = "Training is not affected, and metrics.jsonl has every row."
# Drawing holds the interpreter's lock, for which the training thread then waits.
_MOST_HEAT_MAPS, _LEAST_STEPS_BETWEEN_HEAT_MAPS = 100, 50

Row = dict[str, float]
Entry = tuple[Row, np.ndarray | None]  # With the heads' sparsities, [blocks, heads].


@contextmanager
def wandb_log(config: Config) -> Iterator[Callable[[Row, np.ndarray | None], None]]:
    if config.wandb.mode == "disabled":
        yield lambda row, heads: None
        return
    # The service starts before wandb reads the settings that a run is given.
    os.environ.setdefault("WANDB__SERVICE_WAIT", str(_SECONDS_TO_START))
    rows: SimpleQueue[Entry | None] = SimpleQueue()
    sender = threading.Thread(target=_send, args=(config, rows), name="wandb", daemon=True)
    sender.start()
    try:
        yield lambda row, heads: rows.put((row, heads)) if sender.is_alive() else None
    finally:
        rows.put(None)
        sender.join(_SECONDS_TO_FINISH)
        if sender.is_alive():
            logger.warning("wandb did not finish in time. `wandb sync` uploads what it lacks.")


def _send(config: Config, rows: SimpleQueue[Entry | None]) -> None:
    gap = max(_LEAST_STEPS_BETWEEN_HEAT_MAPS, config.trainer.steps / _MOST_HEAT_MAPS)
    last_heat_map, reported = -math.inf, set()

    @contextmanager
    def warning_once(failure: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if failure not in reported:
                logger.warning("%s: %s. %s", failure, error, _GOES_ON)
            reported.add(failure)

    with warning_once("wandb failed"):
        import wandb

        run = _open_run(config)
        # wandb drops rows whose own step goes backwards, as it does after a resume.
        run.define_metric("*", step_metric="step")
        for row, heads in iter(rows.get, None):
            step, media = int(row["step"]), {}
            folder = Path(config.run.dir) / "validation" / f"step_{step:08d}"
            with warning_once("A picture or video was not sent to wandb"):
                if heads is not None and step >= last_heat_map + gap:
                    last_heat_map = step
                    media["sparsity_by_head"] = wandb.Image(_heat_map(step, heads))
                if captions := read_manifest(folder):
                    media["validation_videos"] = [
                        wandb.Video(str(folder / name), caption=caption, format="mp4")
                        for name, caption in captions.items()
                    ]
            with warning_once("wandb refused a step"):
                run.log(row | media)
        run.finish()


def _heat_map(step: int, heads: np.ndarray) -> np.ndarray:
    """uint8 [height, width, 3]. Without pyplot, which only the main thread may use."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4.5), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(heads, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    axes.set(xlabel="Head", ylabel="Block", title=f"Share of keys skipped at step {step:,}")
    axes.locator_params(integer=True, min_n_ticks=1)
    figure.colorbar(image)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def _open_run(config: Config) -> Any:
    import wandb

    run_dir = Path(config.run.dir)

    def init(online: bool) -> Any:
        # Without the timeout, wandb's exit hook waits for ever for a network that is down.
        settings = wandb.Settings(
            quiet=True, silent=not online, finish_timeout=_SECONDS_TO_FINISH / 2
        )
        return wandb.init(
            project=config.wandb.project,
            entity=config.wandb.entity,
            name=config.wandb.name or run_dir.resolve().name,
            group=config.wandb.group,
            tags=config.wandb.tags or None,  # With None, wandb reads its environment variables.
            notes=config.wandb.notes,
            id=_run_id(run_dir),
            resume="allow",  # Offline too, or `wandb sync` would replace one launch by the next.
            dir=run_dir,
            mode="online" if online else "offline",
            config=asdict(config),
            allow_val_change=True,
            settings=settings,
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
    path = run_dir / WANDB_ID
    if not path.exists():
        storage.replace_file(path, uuid.uuid4().hex[:12].encode())
    return path.read_text().strip()

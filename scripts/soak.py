"""Kill a run over and over, and check that it ends bit-identical to one that was left alone.

    python scripts/soak.py [--kills 100] [--seed 0] [--ranks 1] [key=value ...]

The seed decides which rank gets SIGKILL and when: while it starts, in a step, or while a
checkpoint is on its way to the disk. It runs on the CPU, with the built-in clips.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm import tqdm

from dsv_train.__main__ import main as dsv
from dsv_train.training.checkpoint import Checkpoint, list_checkpoints, open_checkpoint

SETTINGS = [
    *("data.frames=3", "data.height=40", "data.width=40", "model.patch=[1,1,1]"),
    *("model.blocks=2", "model.heads=2", "model.head_size=32", "model.mlp_size=32"),
    *("attention.warmup_steps=12", "attention.threshold=100", "attention.dispatch=always"),
    *("checkpoint.every=2", "validation.every=5", "wandb.mode=disabled"),
]
# The metrics that differ between two runs that computed the same.
TIMINGS = (
    *("tokens_per_second", "step_seconds", "data_seconds", "guard_seconds", "memory_gb"),
    *("mfu", "speedup"),
)
MOMENTS = ("start", "step", "step", "save", "save")
STEPS_PER_KILL = 4  # More than a launch gets done on average, so that the run outlasts the kills.
PATIENCE_SECONDS = 600
FORKS = multiprocessing.get_context("forkserver")


class Launch:
    """`dsv train` on real processes, forked from a server that has done the imports."""

    def __init__(self, run_dir: Path, settings: list[str], ranks: int) -> None:
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._log = run_dir.with_suffix(".log")
        self._log.write_text("")
        command = ["dsv", "train", *settings, f"run.dir={run_dir}"]
        self.ranks: list[BaseProcess] = [
            FORKS.Process(target=run_rank, args=(command, rank, ranks, self._store.port, self._log))
            for rank in range(ranks)
        ]
        for process in self.ranks:
            process.start()

    def has_logged(self) -> bool:
        return self._log.stat().st_size > 0

    def wait_for(self, happened: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not happened():
            if time.monotonic() > deadline or not all(p.is_alive() for p in self.ranks):
                self.fail("The run hung or ended before it was killed")
            time.sleep(0.001)

    def join(self) -> list[int | None]:
        for process in self.ranks:
            process.join(PATIENCE_SECONDS)
            if process.is_alive():
                self.fail("A rank hung")
        return [process.exitcode for process in self.ranks]

    def finish(self) -> None:
        if any(self.join()):
            self.fail("The run failed")

    def fail(self, what: str) -> None:
        for process in self.ranks:
            process.kill()
        sys.exit(f"{what}. The end of its log:\n{self._log.read_text()[-4000:]}")


def run_rank(
    command: list[str],
    rank: int,
    ranks: int,
    port: int,
    log: Path,
    prepare: Callable[[int], object] | None = None,
) -> None:
    """One rank's process. prepare: called with the rank, just before the command."""
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True")
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # Its own is a named semaphore, which a kill would leak.
    if prepare is not None:
        prepare(rank)
    sys.argv = command
    sys.exit(dsv())


def kill_once(run_dir: Path, settings: list[str], ranks: int, dice: random.Random) -> str:
    """Returns what the run was doing, judged by what it left."""
    moment, victim, share = dice.choice(MOMENTS), dice.randrange(ranks), dice.random()
    step = newest_step(run_dir) + dice.randint(1, 4)
    metrics, drafts = run_dir / "metrics.jsonl", run_dir / "checkpoints.partial"
    stamp = modified(metrics)
    launch = Launch(run_dir, settings, ranks)
    if moment == "start":
        # By the first line the ranks have met. Before, only a launcher could report a death.
        launch.wait_for(launch.has_logged)
        time.sleep(0.1 * share)
    else:
        # Until the new launch touches them, the rows are those of the last.
        launch.wait_for(
            lambda: modified(metrics) != stamp and metrics.read_text().count("\n") >= step
        )
        if moment == "save":
            launch.wait_for(drafts.exists)
        time.sleep(0.03 * share)
    launch.ranks[victim].kill()
    launch.join()  # The other ranks must notice by themselves.
    for path in list_checkpoints(run_dir):
        Checkpoint(path).verify()
    if modified(metrics) == stamp:
        return "starting"
    return "saving" if drafts.exists() else "training"


def modified(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


def newest_step(run_dir: Path) -> int:
    return max((Checkpoint(path).step for path in list_checkpoints(run_dir)), default=0)


def result(run_dir: Path) -> dict[str, object]:
    checkpoint = open_checkpoint(run_dir)
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    found: dict[str, object] = {
        key: checkpoint.state[key] for key in ("position", "blocks", "plan")
    }
    found["metrics"] = [{key: row[key] for key in row if key not in TIMINGS} for row in rows]
    for part in checkpoint.parts:
        found[part] = {name: x.numpy().tobytes() for name, x in checkpoint.read(part).items()}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    FORKS.set_forkserver_preload(["dsv_train.commands.train", "torch._dynamo"])
    dice, steps = random.Random(options.seed), 20 + STEPS_PER_KILL * options.kills
    with tempfile.TemporaryDirectory() as folder:
        unbroken, killed = Path(folder, "unbroken"), Path(folder, "killed")
        settings = [*SETTINGS, f"data.cache={folder}/cache", f"trainer.steps={steps}"]
        settings += options.overrides
        Launch(unbroken, settings, options.ranks).finish()
        doing: Counter[str] = Counter()
        for kill in range(1, options.kills + 1):
            what = kill_once(killed, settings, options.ranks, dice)
            doing[what] += 1
            print(f"Kill {kill}, while {what}; step {newest_step(killed)} is saved.", flush=True)
        Launch(killed, settings, options.ranks).finish()
        ours, theirs = result(killed), result(unbroken)
    if differing := [key for key in theirs if ours[key] != theirs[key]]:
        sys.exit(f"The killed run differs from the unbroken one in: {', '.join(differing)}.")
    tally = ", ".join(f"{count} while {what}" for what, count in doing.most_common())
    print(f"Bit-identical after {options.kills} kills ({tally}): {', '.join(theirs)}.")


if __name__ == "__main__":
    main()

"""The settings of a small run, and what it leaves in its folder."""

import json
import shutil

import torch

from dsv_train.configs.load import load_config
from dsv_train.training.checkpoint import list_checkpoints, open_checkpoint
from dsv_train.training.loop import train
from scripts.soak import TIMINGS

STEPS, FIRST_SPARSE_STEP = 7, 4
SMALL_RUN = [
    *("model.blocks=2", "model.heads=3", "model.head_size=16", "model.mlp_size=16"),
    *("model.patch=[1,1,1]", "model.positions=rope", "objective.shift=1"),
    *("attention.threshold=100", "attention.dispatch=always", "attention.rank=8"),
    *(f"attention.warmup_steps={FIRST_SPARSE_STEP - 1}", "attention.observe_every=2"),
    *("attention.mass=0.6", "attention.max_density=1"),
    *("optimizer.warmup_steps=2", "optimizer.lr=0.01", "objective.caption_dropout=0.5"),
    *(f"trainer.steps={STEPS}", "checkpoint.every=0", "validation.every=3", "wandb.mode=disabled"),
    "validation.videos=0",
]


def arguments(run_dir, cache, *overrides):
    return [*SMALL_RUN, f"run.dir={run_dir}", f"data.cache={cache}", *overrides]


def train_here(run_dir, cache, *overrides, device="cpu"):
    return train(load_config(arguments(run_dir, cache, *overrides)), torch.device(device))


def rows_of(run_dir):
    """Without the timings, which no two runs share."""
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [{key: x for key, x in row.items() if key not in TIMINGS} for row in rows]


def saved_steps(run_dir):
    return [int(path.name.removeprefix("step_")) for path in list_checkpoints(run_dir)]


def tensors_of(path):
    checkpoint = open_checkpoint(path)
    return {part: checkpoint.read(part) for part in checkpoint.parts}


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_identical(run_dir, reference):
    assert rows_of(run_dir) == rows_of(reference)
    torch.testing.assert_close(tensors_of(run_dir), tensors_of(reference), rtol=0, atol=0)
    ours, theirs = open_checkpoint(run_dir).state, open_checkpoint(reference).state
    for key in "step", "position", "blocks", "plan", "guard":
        assert ours[key] == theirs[key]


def as_if_killed_after(step, source, run_dir):
    """A copy of a run whose checkpoints end at this step, and whose metrics go further."""
    shutil.copytree(source, run_dir, dirs_exist_ok=True)
    for path, saved in zip(list_checkpoints(run_dir), saved_steps(run_dir), strict=True):
        if saved > step:
            shutil.rmtree(path)

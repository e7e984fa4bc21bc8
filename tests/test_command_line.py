"""The commands, run as a user runs them: in a fresh process."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
import yaml

from dsv_train.configs.load import load_config
from dsv_train.errors import UserError
from dsv_train.sparsity.budgets import kept_mass
from dsv_train.training.checkpoint import open_checkpoint
from dsv_train.training.loop import train

ROOT = Path(__file__).parent.parent
SMALL_CLIPS = ["data.frames=4", "model.blocks=1", "wandb.mode=disabled"]


def python(*arguments, cwd, **variables):
    """On the CPU, and with no wandb key within reach."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    env.pop("TRITON_INTERPRET", None)
    env |= {"CUDA_VISIBLE_DEVICES": "", "WANDB_ERROR_REPORTING": "false", "NETRC": os.devnull}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)


def dsv(*arguments, cwd, **variables):
    return python("-m", "dsv_train", *arguments, cwd=cwd, **variables)


def read_metrics(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("ranks, prints", [("1", True), ("2", False)])
def test_only_a_later_rank_of_several_leaves_the_plan_to_the_first(ranks, prints, tmp_path):
    done = dsv("plan", "plan.tokens=1024", "plan.gpus=1", cwd=tmp_path, RANK="1", WORLD_SIZE=ranks)
    assert (done.returncode, bool(done.stdout)) == (0, prints), done.stderr


def check_learns_and_turns_sparse(rows, blocks=4):
    losses = [row["loss"] for row in rows]
    assert fmean(losses[-20:]) < 0.8 * fmean(losses[:20])
    assert rows[-1]["predictor_loss"] < 0.5 * rows[0]["predictor_loss"]
    assert (rows[0]["sparse_blocks"], rows[0]["sparsity"]) == (0, 0)
    assert rows[-1]["sparse_blocks"] == blocks
    assert rows[-1]["sparsity"] >= 0.5


@pytest.mark.parametrize(
    "overrides, blocks",
    [(["model.blocks=2"], 2), pytest.param([], 4, marks=pytest.mark.slow)],
    ids=["half", "whole"],
)
def test_the_default_run(overrides, blocks, tmp_path):
    done = dsv("train", *overrides, cwd=tmp_path, HOME=str(tmp_path), HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
    run_dir = tmp_path / "runs" / "default"
    rows = read_metrics(run_dir)
    check_learns_and_turns_sparse(rows, blocks)
    assert [row["step"] for row in rows] == list(range(1, 151))
    assert rows[-1]["val_loss"] < rows[49]["val_loss"]
    assert rows[-1]["tokens_per_second"] * rows[-1]["step_seconds"] == pytest.approx(2 * 1024)
    # The guard settles on its least density, where a group keeps only its own two tiles.
    assert rows[-1][f"block_{blocks - 1}/sparsity"] == 0.875
    assert 0.1 < rows[-1][f"block_{blocks - 1}/kept_mass"] <= 1
    # Two more, which the predictor picks, make it more than as many keys at random.
    profiles = np.array(open_checkpoint(run_dir).state["blocks"][-1]["profiles"])
    assert kept_mass(profiles, np.full(len(profiles), 0.25)) > 0.25
    for words in ("1,024 tokens", "offline", "warming up", "now sparse", "150/150"):
        assert words in done.stderr
    assert list(run_dir.glob("wandb/offline-run-*/*.wandb")), done.stderr
    assert yaml.safe_load((run_dir / "config.yaml").read_text())["attention"]["kind"] == "dsv"


@pytest.mark.slow
def test_the_default_run_on_real_clips(real_data, tmp_path):
    done = dsv("train", f"data.path={real_data / 'clips'}", "wandb.mode=disabled", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    check_learns_and_turns_sparse(read_metrics(tmp_path / "runs" / "default"))


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["trian"], "train"),
        (["train", "trainer.stepz=3"], "trainer.steps"),
        (["prepare", "data.height=-1"], "data.height"),
        (["train", "parallel.context=2"], "parallel.context"),
        pytest.param(["train", "data.height=61"], "56 or 64", marks=pytest.mark.slow),
        (["train", "data.path=nowhere"], "nowhere"),
    ],
)
def test_a_mistake_gets_one_message_and_no_traceback(arguments, words, tmp_path):
    done = dsv(*arguments, cwd=tmp_path)
    assert done.returncode == 2
    (message,) = done.stderr.splitlines()
    assert message.startswith("error: ")
    assert words in message
    assert not list(tmp_path.rglob("*.safetensors"))


def test_clips_that_the_model_cannot_take_are_not_encoded(tmp_path):
    config = load_config([f"run.dir={tmp_path}", "data.frames=2", "model.max_positions=4"])
    with pytest.raises(UserError, match=r"Set model\.max_positions=8"):
        train(config, torch.device("cpu"))
    assert not list(tmp_path.rglob("*.safetensors"))


def test_help_lists_the_commands_and_the_keys(tmp_path):
    assert "prepare" in dsv(cwd=tmp_path).stdout
    assert "heads: 16" in dsv("train", "--help", "model=moviegen_2_7b", cwd=tmp_path).stdout


def test_the_links_at_the_top_level_shadow_no_library():
    code = """
import importlib.util
from diffusers import AutoencoderKLWan
from transformers import T5EncoderModel
import dsv_train.kernels.attention
print(importlib.util.find_spec("kernels").origin)
"""
    done = python("-c", code, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "__init__" not in done.stdout or "site-packages" in done.stdout
    for name in ("configs", "data", "kernels", "models", "parallel"):
        assert (ROOT / name).readlink() == Path("dsv_train", name)


def test_output_that_nobody_reads_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed:
        command = [sys.executable, "-m", "dsv_train", "--help"]
        ended = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, check=False)
    assert (ended.returncode, ended.stderr) == (141, b"")

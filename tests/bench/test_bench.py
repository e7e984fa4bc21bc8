import json
import math

import pytest
import torch

from dsv_train.bench import kernel_timing as kernels
from dsv_train.bench import steps
from dsv_train.bench.results import Result, speedups
from dsv_train.commands import bench
from dsv_train.configs.load import load_config
from dsv_train.errors import UserError
from dsv_train.training.loop import train
from tests.small_runs import DATA, SPARSE_FROM_STEP_2, small_trainer


@pytest.mark.parametrize("tokens", [256, 257, 75_600, 131_072, 524_288])
def test_the_grid_has_exactly_the_tokens_asked_for(tokens):
    grid = steps.grid_of(tokens)
    assert math.prod(grid) == tokens
    assert tokens == 257 or max(grid) <= 2 * min(grid)


def test_speed_is_over_the_fastest_dense_attention_of_the_same_case():
    times = [(1, "flash", 12), (1, "cudnn", 8), (1, "dsv", 2), (1, "selection", 1), (2, "dsv", 2)]
    results = [Result("attention", tokens, 0.1, name, ms, 1) for tokens, name, ms in times]
    assert speedups(results) == [8 / 12, 1, 4, None, None]


def test_bench_reports_every_part(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(steps, "_SECONDS_OF_STEPS", 1e-6)
    monkeypatch.setattr(kernels.time_call, "__defaults__", (1e-6,))
    run = [f"run.dir={tmp_path / 'run'}", "data.frames=8", "model.blocks=2", "wandb.mode=disabled"]
    train(load_config([*run, *SPARSE_FROM_STEP_2, "trainer.steps=2"]), torch.device("cpu"))
    wanted = [
        "bench.tokens=[512]",
        "bench.densities=[0.25,0.9]",
        "bench.parts=[attention,step,auto]",
    ]
    monkeypatch.setenv("HOME", str(tmp_path))  # A shell leaves ~ as it is after such a key.
    monkeypatch.chdir(tmp_path)
    bench.run(load_config(["bench.dir=~/", "bench.run=~/run", *wanted]))

    rows = json.loads((tmp_path / "bench.json").read_text())["results"]
    kept = {(row["part"], row["density"], row["name"]): row["kept"] for row in rows}
    assert kept["trained", 0.25, "dsv"] == 0.25
    assert kept["attention", 0.25, "dsv_whole"] == kept["step", 0.25, "dsv"] == 0.25
    assert kept["attention", 0.25, "flash"] == kept["step", 0.25, "dense"] == 1
    assert (kept["auto", 0.25, "dsv"], kept["auto", 0.9, "dsv"]) == (0.25, 1)
    printed = capsys.readouterr().out
    assert "2 of 4 blocks" in printed
    assert (tmp_path / "bench.md").read_text() in printed
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_a_step_that_would_skip_its_update_is_not_timed():
    trainer = small_trainer("attention=dense", "trainer.global_batch=1")
    next(trainer.model.parameters()).register_hook(lambda grad: grad * math.nan)
    with pytest.raises(UserError, match="gradient norm of nan"):
        steps.whole_step(trainer, *DATA.batches(trainer))


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"bench\.run=.* has no checkpoint"):
        bench.run(load_config([f"bench.dir={tmp_path}", f"bench.run={tmp_path}"]))

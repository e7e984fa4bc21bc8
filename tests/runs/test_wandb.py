"""Against a mock in the process, or offline. Nothing here reaches a server."""

import importlib.util
import os
import sys
import threading
from functools import partial
from unittest.mock import Mock

import pytest

from dsv_train.training import wandb_log
from tests.runs.jobs import PATIENCE, run_job
from tests.runs.results import STEPS, arguments, as_if_killed_after, rows_of, train_here


@pytest.fixture
def wandb(monkeypatch):
    mock = Mock()
    mock.Settings.model_fields = {}
    monkeypatch.setitem(sys.modules, "wandb", mock)
    return mock


def logged_steps(wandb):
    return [call.args[0]["step"] for call in wandb.init.return_value.log.call_args_list]


def modes(wandb):
    return [call.kwargs["mode"] for call in wandb.init.call_args_list]


def test_a_resume_logs_to_the_same_run_under_the_true_steps(wandb, tmp_path, cache):
    train_here(tmp_path, cache, "wandb.mode=online", "checkpoint.every=5")
    as_if_killed_after(5, tmp_path, tmp_path / "copy")
    train_here(tmp_path / "copy", cache, "wandb.mode=online")

    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert (second["id"], second["resume"]) == (first["id"], "allow")
    assert logged_steps(wandb) == [*range(1, STEPS + 1), 6, 7]
    run = wandb.init.return_value
    run.define_metric.assert_called_with("*", step_metric="step")
    assert run.finish.call_count == 2
    wanted = {"loss", "grad_norm", "tokens_per_second", "memory_gb"}
    wanted |= {f"block_1/{key}" for key in ("sparse", "predictor_loss", "sparsity", "kept_mass")}
    assert wanted <= run.log.call_args.args[0].keys()


def test_without_a_key_it_logs_offline_and_says_so(wandb, tmp_path, cache, log):
    wandb.login.return_value = False
    train_here(tmp_path, cache, "wandb.mode=online", "trainer.steps=1")
    assert (modes(wandb), logged_steps(wandb)) == (["offline"], [1])
    assert "No wandb key was found" in log.text


def test_without_a_connection_it_logs_offline(wandb, tmp_path, cache, log):
    wandb.init.side_effect = [TimeoutError("no answer"), wandb.init.return_value]
    train_here(tmp_path, cache, "wandb.mode=online", "trainer.steps=1")
    assert (modes(wandb), logged_steps(wandb)) == (["online", "offline"], [1])
    assert "no answer" in log.text


@pytest.mark.parametrize("call", ["init", "log", "finish"])
def test_a_failure_is_told_once_and_stops_nothing(call, wandb, tmp_path, cache, log):
    owner = wandb if call == "init" else wandb.init.return_value
    getattr(owner, call).side_effect = RuntimeError("broken pipe")
    assert train_here(tmp_path, cache, "wandb.mode=offline", "trainer.steps=2") == 0
    assert len(rows_of(tmp_path)) == 2
    assert log.text.count("broken pipe") == 1


def test_a_hang_stops_nothing(wandb, tmp_path, cache, log, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(wandb_log, "_SECONDS_TO_FINISH", 0)
    wandb.init.return_value.log.side_effect = lambda row: released.wait(PATIENCE)
    assert train_here(tmp_path, cache, "wandb.mode=offline", "trainer.steps=2") == 0
    assert not wandb.init.return_value.finish.called
    assert "wandb did not finish" in log.text
    released.set()


def keep_wandb_at_home(home, _rank):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    os.environ.update(HOME=home, WANDB_ERROR_REPORTING="false", WANDB_MODE="offline")


@pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs wandb")
def test_the_real_library_stores_the_rows_offline(tmp_path, cache):
    settings = arguments(tmp_path, cache, "wandb.mode=offline", "trainer.steps=2")
    ended = run_job(settings, mishap=partial(keep_wandb_at_home, str(tmp_path)))
    assert ended.codes == [0] and "wandb failed" not in ended.logs[0], ended.logs
    run_id = (tmp_path / "wandb_id.txt").read_text()
    (stored,) = tmp_path.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    assert all(repr(row["loss"]).encode() in stored.read_bytes() for row in rows_of(tmp_path))

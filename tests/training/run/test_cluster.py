"""What a real cluster does and this machine does not, with mocks."""

import errno
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from dsv_train import storage
from dsv_train.configs.load import load_config
from dsv_train.errors import UserError
from dsv_train.parallel import process
from dsv_train.training import loop
from dsv_train.training.checkpoint.staging import Staging
from dsv_train.training.run import run_folder
from tests.training.run.jobs import run_job
from tests.training.run.results import arguments, as_if_killed_after, saved_steps, train_here

SLURM_SCRIPT = Path(__file__).parents[3] / "scripts/slurm.sbatch"


def be_an_nfs_client(rank):
    """The second node finds run.dir missing at first, and must not look for it early."""
    if rank == 0:
        return
    loop.check_keys = Mock(side_effect=AssertionError("looked before the folder was made"))
    real, misses = Path.is_dir, iter(range(2))
    Path.is_dir = lambda path: real(path) and (path.name != "nfs" or next(misses, None) is None)


def test_a_node_waits_for_a_folder_that_nfs_shows_late(tmp_path, cache):
    keys = arguments(tmp_path / "nfs", cache, "trainer.steps=1")
    ended = run_job(keys, ranks=2, mishap=be_an_nfs_client)
    assert ended.codes == [0, 0], ended.logs


def test_a_folder_that_never_appears_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_VISIBILITY_SECONDS", 0)
    with pytest.raises(UserError, match="Rank 8 cannot see"):
        run_folder._check_shared(tmp_path / "absent", 8)


def test_without_flock_a_killed_run_resumes_on_another_node(tmp_path, cache, unbroken, monkeypatch):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOSYS, "not implemented")))
    as_if_killed_after(3, unbroken(1), tmp_path)
    (tmp_path / ".lock").write_text("123\nanother-node\n")
    train_here(tmp_path, cache, "trainer.steps=4", "checkpoint.keep=2")
    assert saved_steps(tmp_path) == [3, 4]


def test_gpus_that_cuda_cannot_start_are_refused(monkeypatch):
    old = RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=old))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with pytest.raises(UserError, match=r"8 GPUs.*too old.*Update"), process.process_group():
        pass
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with process.process_group() as device:
        assert device.type == "cpu"


def test_a_gloo_that_cannot_connect_names_its_variable(monkeypatch):
    failure = RuntimeError("Gloo connectFullMesh failed with Connection refused")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(process, "has_gpu", lambda: False)
    monkeypatch.setattr(
        process.dist, "rendezvous", lambda _: iter([(process.dist.HashStore(), 0, 1)])
    )
    monkeypatch.setattr(process.dist, "init_process_group", Mock(side_effect=failure))
    with pytest.raises(UserError, match="Set GLOO_SOCKET_IFNAME"), process.process_group():
        pass


def test_a_save_from_a_new_thread_never_selects_gpu_0(monkeypatch):
    """As in torch, leaving a stream selects the device that was current before it."""
    gpu = SimpleNamespace(current=0, selected=[])

    @contextmanager
    def device(chosen):
        before, gpu.current = gpu.current, chosen.index
        yield
        gpu.current = before  # This restores the number alone, and makes no context.

    @contextmanager
    def stream(_):
        before = gpu.current
        yield
        gpu.selected.append(before)

    third = torch.device("cuda", 3)
    monkeypatch.setattr(torch.cuda, "Stream", lambda chosen: Mock(device=chosen))
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "stream", stream)
    Staging({}, rank=3, device=third).copy(after=None)
    assert gpu.selected == [3]


def test_the_slurm_script_asks_for_the_node_s_memory():
    assert "#SBATCH --mem=0" in SLURM_SCRIPT.read_text().splitlines()


@pytest.mark.parametrize("hours, limit", [(100, 99.75), (0.2, 0.1), (None, None)])
def test_an_older_slurm_is_asked_for_the_end_of_the_job(hours, limit, tmp_path):
    end = "N/A" if hours is None else int(time.time() + 3600 * hours)
    commands = {"srun": r'printf "%s\n" "$@"', "scontrol": "echo a1"}
    commands["squeue"] = f'test "$SLURM_TIME_FORMAT" = %s && echo {end}'
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {f"SLURM_{name}": "1" for name in ("JOB_ID", "JOB_NODELIST", "JOB_NUM_NODES")}
    env |= {"SLURM_CPUS_ON_NODE": "8", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    words = subprocess.check_output(["bash", SLURM_SCRIPT], env=env, text=True).splitlines()
    config = load_config(words[words.index("train") + 1 :])
    assert config.trainer.max_hours == pytest.approx(limit, abs=0.04)

"""mfu against the products that torch counts in a real pass, and the speed-up from set timings."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from dsv_train.attention.block_attention import BlockAttention
from dsv_train.configs.load import load_config
from dsv_train.sparsity.dispatcher import AttentionTimes
from dsv_train.training import loop
from dsv_train.training.run import speed
from tests.data.media import write_dataset
from tests.models.hunyuan15 import pipelines as hunyuan
from tests.models.wan.pipelines import run_keys, save_pipeline
from tests.training.run.jobs import finish_job
from tests.training.run.results import FIRST_SPARSE_STEP, arguments, train_here

ONE_TFLOP = "trainer.peak_tflops=1", "validation.every=0"
TOKENS, TILES, BLOCKS, HEADS, HEAD_SIZE, CLIPS = 300, 5, 2, 3, 16, 2


def read_rows(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def logged_flops(run_dir, ranks=1):
    return [row["mfu"] * row["step_seconds"] * ranks * 1e12 for row in read_rows(run_dir)]


@pytest.fixture
def counted(monkeypatch):
    """Each step's FLOPs, with attention as plain matrix products."""
    flops, real = [], loop.train_step

    def train_step(trainer, batches):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            row = real(trainer, batches)
        flops.append(counter.get_total_flops())
        return row

    monkeypatch.setattr(loop, "train_step", train_step)
    return flops


def test_a_dense_step_counts_what_torch_counts_but_no_recomputation(counted, tmp_path, cache):
    keys = *ONE_TFLOP, "attention=dense", "trainer.steps=1", "trainer.micro_batch=1"
    train_here(tmp_path / "plain", cache, *keys)
    train_here(tmp_path / "again", cache, *keys, "trainer.recompute=all")
    assert counted[1] > counted[0]
    assert logged_flops(tmp_path / "plain") == pytest.approx(counted[:1])
    assert logged_flops(tmp_path / "again") == pytest.approx(counted[:1])
    assert "speedup" not in read_rows(tmp_path / "plain")[0]


@pytest.mark.parametrize("from_image", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_lora_counts_no_gradients_of_frozen_weights(from_image, counted, tmp_path):
    pipeline = save_pipeline(tmp_path / "wan", from_image=from_image)
    keys = run_keys(pipeline, write_dataset(tmp_path / "clips", 2, frames=9), tmp_path / "run")
    keys += [*ONE_TFLOP, "attention=dense", "trainer.steps=1", "trainer.recompute=none"]
    loop.train(load_config([*keys, "model.lora_rank=4"]), torch.device("cpu"))
    assert logged_flops(tmp_path / "run") == pytest.approx(counted)


@pytest.mark.slow
def test_joint_attention_counts_the_caption_but_not_its_padding(counted, tmp_path, monkeypatch):
    def joint(_self, q, k, v, text_q, text_k, text_v, mask):
        (real,) = mask
        whole = (
            torch.cat([x, y[:, :, real]], 2) for x, y in ((q, text_q), (k, text_k), (v, text_v))
        )
        out, text_out = F.scaled_dot_product_attention(*whole), torch.zeros_like(text_q)
        text_out[:, :, real] = out[:, :, q.shape[2] :]
        return out[:, :, : q.shape[2]], text_out

    monkeypatch.setattr(BlockAttention, "joint", joint)
    pipeline, clips = (
        hunyuan.save_pipeline(tmp_path / "model"),
        write_dataset(tmp_path / "clips", 2, frames=9),
    )
    keys = [
        *run_keys(pipeline, clips, tmp_path / "run"),
        *ONE_TFLOP,
        "model=hunyuan15",
        "attention=dense",
    ]
    keys += ["trainer.steps=1", "trainer.recompute=none", "trainer.micro_batch=1"]
    loop.train(load_config([*keys, "objective.caption_dropout=0"]), torch.device("cpu"))
    assert logged_flops(tmp_path / "run") == pytest.approx(counted)


@pytest.mark.parametrize("summaries", [False, True])
def test_skipped_keys_do_not_count_and_each_summary_counts_as_one(summaries, tmp_path, cache):
    keys = f"attention.summaries={summaries}", f"trainer.steps={FIRST_SPARSE_STEP}"
    train_here(tmp_path, cache, *ONE_TFLOP, *keys)
    flops, sparsity = logged_flops(tmp_path), read_rows(tmp_path)[-1]["sparsity"]
    keys_scored = (1 - sparsity) * TILES * 64 + summaries * 2 * TILES
    # Two products of two operations forward, and twice as many backward.
    per_key = 3 * 4 * HEAD_SIZE * HEADS * BLOCKS * TOKENS * CLIPS
    assert sparsity > 0 and flops[0] - flops[-1] == pytest.approx(per_key * (TOKENS - keys_scored))


def test_a_frozen_step_is_one_forward_pass(tmp_path, cache, monkeypatch):
    counted, real = [], loop.train_step

    def train_step(trainer, batches):
        def start(*_):
            counter.__enter__()

        def stop(*_):
            counter.__exit__(None, None, None)
            counted.append(counter.get_total_flops())

        counter, model = FlopCounterMode(display=False), trainer.model
        trainer.attention.observer.watch = lambda *_: (
            None
        )  # The profiler's products are not counted.
        with (
            sdpa_kernel(SDPBackend.MATH),
            model.register_forward_pre_hook(start),
            model.register_forward_hook(stop),
        ):
            return real(trainer, batches)

    monkeypatch.setattr(loop, "train_step", train_step)
    keys = "trainer.frozen_warmup=true", "trainer.micro_batch=1", "trainer.steps=1"
    train_here(tmp_path, cache, *ONE_TFLOP, *keys)
    assert logged_flops(tmp_path) == pytest.approx(counted)
    (row,) = read_rows(tmp_path)
    assert row["tokens_per_second"] * row["step_seconds"] == pytest.approx(TOKENS)


def test_ranks_share_the_same_work(tmp_path, cache):
    keys = *ONE_TFLOP, "attention=window", "trainer.steps=1"
    train_here(tmp_path / "one", cache, *keys)
    finish_job(arguments(tmp_path / "four", cache, *keys), ranks=4)
    assert logged_flops(tmp_path / "four", ranks=4) == pytest.approx(logged_flops(tmp_path / "one"))


def test_the_speed_up_adds_back_what_sparse_attention_saved(tmp_path, cache, monkeypatch):
    # For one block: 1 s dense, and as many seconds sparse as its density.
    times = AttentionTimes(1.0, (0.1, 0.1), (0.5, 0.5))
    monkeypatch.setattr(speed, "time_attention", lambda *_: times)
    train_here(tmp_path, cache, f"trainer.steps={FIRST_SPARSE_STEP + 1}")
    first, *_, last = read_rows(tmp_path)
    saved = last["sparsity"] * BLOCKS
    assert first["speedup"] == 1 and "mfu" not in first
    assert last["speedup"] == pytest.approx(1 + saved / last["step_seconds"]) and saved > 0


@pytest.mark.parametrize(
    "name, peak",
    [
        *(("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA H200", 989)),
        *(("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA H20", None), ("NVIDIA RTX A1000", None)),
        *(("NVIDIA GeForce RTX 4090", 165), ("NVIDIA GeForce RTX 4090 Laptop GPU", None)),
        *(("NVIDIA GB200", 2500), ("NVIDIA B200", 2250), ("NVIDIA H100 NVL", 835)),
    ],
)
def test_a_gpu_is_known_by_its_whole_name(name, peak):
    assert speed.peak_tflops(name) == peak


@pytest.mark.gpu
def test_a_gpu_logs_mfu_and_the_speed_up(tmp_path, cache):
    train_here(tmp_path, cache, device="cuda")
    last = read_rows(tmp_path)[-1]
    assert last["speedup"] > 0
    assert speed.peak_tflops(torch.cuda.get_device_name()) is None or 0 < last["mfu"] < 1

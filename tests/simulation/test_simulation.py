"""`dsv plan`, the simulator behind it, and its calibration."""

import json
import re
import runpy
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dsv_train.commands import plan as command
from dsv_train.configs.composition import Files
from dsv_train.configs.load import load_config
from dsv_train.data.data_config import Size
from dsv_train.errors import UserError
from dsv_train.parallel.planning.cost import (
    Demand,
    Passes,
    plan_imbalance,
    plan_seconds,
    rank_seconds,
)
from dsv_train.parallel.planning.rates import SHIPPED_RATES, Launches, Rates, Work, load_rates
from dsv_train.parallel.planning.solver import solve
from dsv_train.parallel.rank_plan import Plan
from dsv_train.simulation.fitting import Timed, fit_costs, fit_gpu, fit_host
from dsv_train.simulation.layout_search import forecast, with_layout
from dsv_train.simulation.profile import Profile
from dsv_train.simulation.replay import random_selector, replay
from dsv_train.simulation.scenario import Clips, Scenario, find_clips
from dsv_train.simulation.timing import step_time
from dsv_train.sparsity.budgets import PROFILE_DENSITIES
from dsv_train.training.checkpoint.saved_profile import read_profile
from dsv_train.training.loop import train
from tests.parallel.jobs import RATES, make_job
from tests.parallel.peak_memory import measure_peak, predict_peak
from tests.ranks import run_on_ranks
from tests.small_runs import SPARSE_FROM_STEP_2, RandomData, small_trainer, take_steps
from tests.training.run.caches import write_cache

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
LARGE = ["model=moviegen_2_7b", "plan.tokens=131072"]


@pytest.fixture
def plan(monkeypatch, capsys):
    def run(*overrides):
        monkeypatch.setattr(sys, "argv", ["dsv", "plan", *overrides])
        command.run(load_config(overrides))
        return capsys.readouterr().out

    return run


@pytest.fixture
def no_hub(monkeypatch):
    def refuse(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run's folder and its last metrics."""
    folder = tmp_path_factory.mktemp("run")
    overrides = ["data.frames=4", "model.blocks=2", "trainer.steps=2", "wandb.mode=disabled"]
    overrides += [*SPARSE_FROM_STEP_2, "attention.mass=0.6", "attention.max_density=1"]
    train(load_config([f"run.dir={folder}", *overrides]), torch.device("cpu"))
    return folder, json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


def test_the_launch_line_is_a_valid_run_of_the_recommended_layout(plan):
    text = plan(*LARGE, "plan.gpus=16", "run.dir=my runs/a", "parallel.context=16")
    words = shlex.split(text.splitlines()[-1])
    assert words[:3] == ["torchrun", "--nnodes=2", "--nproc-per-node=8"]
    config = load_config(words[words.index("train") + 1 :])
    (row,) = (line.split() for line in text.splitlines() if line.endswith("recommended"))
    layout = config.parallel.context, config.parallel.replicas, config.trainer.recompute
    assert row[:3] == list(map(str, layout))
    assert float(row[3]) <= 72
    assert (config.run.dir, config.model.blocks, config.plan.tokens) == ("my runs/a", 32, None)
    assert "Add data.path" in text and "plan.tokens does not size" in text
    assert "2.7B parameters" in text and "simulated" in text


@pytest.mark.parametrize("memory_gb, mode", [(141, "auto"), (15, "keep_attention")])
def test_the_launch_line_keeps_auto_recomputation_or_says_that_it_does_not(plan, memory_gb, mode):
    text = plan(*LARGE, "trainer.global_batch=1", f"plan.memory_gb={memory_gb}")
    assert text.endswith(f"trainer.recompute={mode}\n")
    assert ("replaces your trainer.recompute=auto" in text) == (mode != "auto")


def test_without_the_hub_one_short_warning_gives_the_assumed_vae(no_hub, caplog):
    find_clips(load_config(["recipe=2_7b_130k"]))
    (warning,) = caplog.messages
    assert warning.startswith("data.vae=") and "4x8x8" in warning and "no network" not in warning


def test_blocks_stay_dense_where_sparsity_or_its_exchanges_would_be_slower(plan):
    advice, one_clip = "Set attention.dispatch=auto", [*LARGE, "trainer.global_batch=1"]
    crowded = ["plan.gpus=128", "attention.density=0.2", "parallel.context=128"]
    text = plan(*one_clip, *crowded, "attention.dispatch=always")
    assert "32 of 32 blocks keep 20%" in text and advice in text
    assert advice not in plan(*one_clip, "attention.density=0.2")
    short = ["attention.density=0.2", "plan.tokens=4096"]
    for overrides in (["attention.density=0.99"], short, crowded):
        text = plan(*one_clip, *overrides)
        assert "Attention: dense, because" in text and advice not in text


def test_a_cache_that_is_used_alone_gives_the_clips(tmp_path):
    cache = f"data.cache={write_cache(tmp_path, Size(3, 40, 40)).folder}"
    assert find_clips(load_config([cache])) == Clips(3 * 5 * 5, 12, 8)
    assert find_clips(load_config([cache, "data.path=videos"])).tokens == 16 * 8 * 8
    assert find_clips(load_config([cache, "data.frames=32"])).tokens == 32 * 8 * 8


def test_only_a_cache_of_the_user_s_clips_spares_the_reminder(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_cache(tmp_path / "cache", Size(3, 40, 40))
    (tmp_path / "empty").mkdir()
    assert "Add data.path" not in plan(*LARGE, "data.cache='~/cache'")
    assert "Add data.path" in plan(*LARGE, f"data.cache={tmp_path / 'empty'}")


def test_what_does_not_fit_is_told_how_many_gpus_it_needs(plan):
    huge = ["model=moviegen_30b", "plan.tokens=524288"]
    with pytest.raises(UserError, match=r"No layout fits on plan\.gpus=8") as caught:
        plan(*huge)
    enough = int(str(caught.value).rpartition("It fits with plan.gpus=")[2].rstrip("."))
    assert "recommended" in plan(*huge, f"plan.gpus={enough}")
    with pytest.raises(UserError, match="No layout fits"):
        plan(*huge, f"plan.gpus={enough // 2}")


def test_a_layout_that_cannot_share_the_batch_lists_those_that_can(plan):
    text = plan(*LARGE, "plan.gpus=32", "parallel.context=2")
    assert "These can: 4, 8, 16, 32." in text


@pytest.mark.parametrize(
    "override, words",
    [
        ("plan.gpus=12", "Set it to 8 or 16"),
        ("plan.gpus=0", "plan.gpus=0"),
        ("trainer.cuda_graphs=true", "plan.gpus is 8"),
        ("plan.profile=/no/such/run", "plan.profile: /no/such/run"),
        ("data.vae=/no/such/vae", "data.vae=/no/such/vae"),
        ("plan.tokens=1", "trainer.global_batch=8"),
        ("data.height=65", "data.height"),
    ],
)
def test_bad_input_is_refused(plan, override, words):
    with pytest.raises(UserError, match=words):
        plan(override)


@pytest.mark.parametrize("recipe", [r for r in Files().groups()["recipe"] if r[0].isdigit()])
def test_recipes_have_their_length_and_fit_their_gpus(recipe, no_hub):
    config = load_config([f"recipe={recipe}"])
    size, _, length = recipe.rpartition("_")
    scenario = Scenario(config, find_clips(config), config.plan.gpus)
    assert scenario.clips.tokens == {"130k": 2**17, "260k": 2**18, "520k": 2**19}[length]
    assert scenario.parameters == pytest.approx({"2_7b": 2.7e9, "30b": 30e9}[size], rel=0.05)
    assert scenario.clips_per_rank * scenario.gpus == 8 * config.parallel.context
    assert forecast(scenario, Profile.unobserved()).fits


def test_a_profile_gives_the_budgets_that_its_run_had(trained, plan):
    folder, row = trained
    config = load_config(["model.blocks=2", "attention.mass=0.6", "attention.max_density=1"])
    for block, demand in enumerate(read_profile(folder).demands(config, 256)):
        assert 1 - np.mean(demand.counts) / 4 == row[f"block_{block}/sparsity"] > 0
    assert f"by the profile of {folder}" in plan(*LARGE, f"plan.profile={folder}")


def test_a_profile_is_stretched_to_a_larger_model():
    densities = np.array([[0.1, 0.2], [0.3, 0.4]])
    masses = np.minimum(1, 0.5 * PROFILE_DENSITIES / densities[..., None])
    profile = Profile(masses, np.array([True, False]), {2: 2 * densities, 8: densities})
    config = load_config(
        ["model.heads=3", "attention.mass=0.5", "attention.max_density=0.5", "parallel.context=16"]
    )
    demands = profile.demands(config, 6400)
    assert [demand.counts for demand in demands] == [(10, 20, 30)] * 2 + [None] * 2
    coarse, fine = (0.2, 0.4, 0.6), (0.1, 0.2, 0.3)
    assert demands[0].remote == {2: coarse, 4: coarse, 8: fine, 16: fine}


def test_the_table_has_every_row_and_our_plan_is_the_fastest_sparse_one(trained, capsys):
    runpy.run_path(BENCHMARKS / "parallel_table.py")["main"](trained[0], "model.blocks=3")
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if "|" in line]
    assert len(rows) == 2 + 2 * 3 * 5
    timed = [list(map(float, row[6:10])) for row in rows[2:] if "fit" not in row[3]]
    assert len(timed) > 20
    assert all(ours <= 1.01 * min(others) for *others, ours in timed)
    # Only a share of 1,024 tokens is so small that sparsity's launches may cost more than it saves.
    larger = [row for row in rows[2:] if int(row[1].replace(",", "")) > 1024 * int(row[2])]
    assert all(float(row[9]) <= 1.01 * float(row[5]) for row in larger if "fit" not in row[3])
    assert all(float(row[10]) >= 1 for row in rows[2:] if row[1].strip() == "524,288")


def test_sharing_heads_evens_out_the_study_s_budgets_on_16_nodes_and_saves_time():
    profile = Profile.of_run(json.loads((BENCHMARKS / "study_profile.json").read_text()))
    job = make_job(2**19, 128, 16)
    demand = profile.demands(load_config(["model=moviegen_2_7b"]), job.tokens)[0]
    assert max(demand.counts) > 3 * min(demand.counts)
    shared, whole = solve(job, demand), solve(job, demand, sharing=False)
    for measure in plan_imbalance, plan_seconds:
        assert measure(job, demand, shared) < measure(job, demand, whole)


@pytest.mark.slow
def test_the_manual_has_the_table_that_the_shipped_rates_give(capsys):
    runpy.run_path(BENCHMARKS / "parallel_table.py")["main"](BENCHMARKS / "study_profile.json")
    _, table = capsys.readouterr().out.split("\n\n")
    assert table in (BENCHMARKS.parent / "docs" / "parallelism.md").read_text()


def test_step_time_counts_the_flops_that_a_real_step_does(tmp_path):
    free = Work()._asdict()
    rates = {"format_version": 1, "source": "", "matmul_flop": 1, "copied_byte": 0}
    rates["host"] = dict.fromkeys(("forward", "backward"), Launches()._asdict())
    rates["head_sizes"] = {"32": {"forward": free, "backward": free}}
    (tmp_path / "rates.json").write_text(json.dumps(rates))
    overrides = ["attention=dense", f"parallel.rates={tmp_path / 'rates.json'}"]
    overrides += ["trainer.recompute=all", "trainer.micro_batch=1", "data.text_tokens=4"]
    data = RandomData()
    trainer = small_trainer(*overrides, data=data)
    with FlopCounterMode(display=False) as counter:
        take_steps(trainer, 1, data)
    products = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    scenario = Scenario(trainer.config, Clips(450), 1)
    time = step_time(scenario, [Demand()] * 2, scenario.solve([Demand()] * 2))
    assert time.layers == pytest.approx(products, rel=0.05)


SHAPED_LIKE_LARGE = [
    *("model.heads=8", "model.head_size=16", "model.mlp_size=512", "model.positions=learned"),
    *("model.max_positions=32", "attention=window", "attention.density=0.02"),
    "trainer.global_batch=1",
]


@pytest.mark.parametrize("recompute", ["none", "keep_outputs", "keep_attention", "all"])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_predicted_memory_is_close_to_a_real_step(recompute, compiled):
    overrides = [f"trainer.recompute={recompute}", f"trainer.compile={compiled}", "model.blocks=3"]
    overrides += ["trainer.precision=bf16"] * compiled
    config, peak = measure_peak([*SHAPED_LIKE_LARGE, *overrides], (4, 32, 32))
    assert predict_peak(config, Clips(4096, 4, 8)) == pytest.approx(peak, rel=0.15)


def measure_peaks(layouts):
    return [measure_peak([*SHAPED_LIKE_LARGE, *layout], (2, 32, 32)) for layout in layouts]


@pytest.mark.slow
def test_predicted_memory_is_close_to_a_real_step_on_ranks():
    """Dense, because the CPU's sparse kernel has large buffers that the GPU's has not."""
    shared = ["attention.kind=dense", "trainer.recompute=keep_attention", "parallel.context=4"]
    layouts = [[*shared, f"parallel.head_ranks={ranks}"] for ranks in (1, 2, 4)]
    for config, peak in run_on_ranks(4, measure_peaks, layouts)[0]:
        assert predict_peak(config, Clips(2048, 4, 8), gpus=4) == pytest.approx(peak, rel=0.15)


def test_fitting_finds_the_costs_that_made_the_times():
    work = np.random.default_rng(0).uniform(size=(13, 7)) * [1e13, 1e13, 1e9, 1e8, 1e9, 1, 1]
    work = [Work(*row) for row in work]
    fitted = fit_costs(work, np.dot(work, RATES.forward))
    assert fitted == pytest.approx(RATES.forward, rel=1e-6, abs=0)
    # The best fit of these would have calls give time back.
    fitted = fit_costs([Work(scores=1, calls=1), Work(scores=2, calls=1)], [1, 3])
    assert fitted == pytest.approx(Work(scores=15 / 13))


def test_the_calibration_finds_the_rates_of_a_made_up_machine():
    """It is slow enough to hold up some of the shares that are meant to time the GPU."""
    cases = list(
        runpy.run_path(BENCHMARKS / "parallel_calibrate.py")["list_cases"](128, 0, True, False)
    )
    host = Launches(1e-3, 15e-4, 1e-3, 5e-4, 1e-3, 5e-4, 1e-3)
    machine = replace(RATES, host_forward=host, host_backward=host, backward=RATES.forward)
    shares = {"host": [], "fit": [], "check": []}
    for role, _, job, counts, plan, rank in cases:
        demand = Demand(counts)
        half = rank_seconds(replace(job, rates=machine), demand, plan, rank) / 2
        shares[role].append(Timed((job, demand, plan, rank), half, half))
    launches = fit_host(shares["host"])
    assert launches[0] == pytest.approx(host)
    fitted = Rates("", *fit_gpu(shares["fit"], launches), 0, 0, *launches)
    for (job, *share), half, _ in shares["check"]:
        assert rank_seconds(replace(job, rates=fitted), *share) == pytest.approx(2 * half)
    with pytest.raises(UserError, match="held up"):
        fit_gpu(shares["host"], launches)


def test_a_replay_measures_the_share_that_it_fetches():
    job = make_job(2048, 16, 2, 16, passes=Passes(itemsize=4))
    selector = random_selector(job, (2, 17), torch.device("cpu"))
    found = replay(job, Plan(1, 16, (0, 0)), 5, selector, torch.device("cpu"))
    # One group, which keeps its own 2 tiles and none or 15 of the other 30.
    assert found.remote == [0, 0.5]


def test_a_replay_has_noise_enough_for_every_key_and_value(monkeypatch):
    monkeypatch.setattr("dsv_train.simulation.replay._STRIDE", 0)
    job = make_job(512, 4, 1, 16, passes=Passes(itemsize=4))
    selector = random_selector(job, (8,), torch.device("cpu"))
    assert replay(job, Plan(1, 4, (0,)), 0, selector, torch.device("cpu")).remote == [1]


@pytest.mark.slow
def test_calibration_writes_rates_that_load_and_can_be_refitted(tmp_path, monkeypatch, capsys):
    def calibrate(*options, complaint=None):
        monkeypatch.setattr(sys, "argv", ["calibrate", str(tmp_path), "--head-sizes=16", *options])
        with pytest.raises(SystemExit) as caught:
            runpy.run_path(BENCHMARKS / "parallel_calibrate.py", run_name="__main__")
        assert complaint in caught.value.code if complaint else not caught.value.code
        return load_rates(str(tmp_path / "rates.json"), 16)

    rates = calibrate()
    (tmp_path / "rates.json").unlink()
    assert calibrate("--refit") == rates
    capsys.readouterr()
    # An hour a call, because a CPU may come near the real rates by chance.
    slow, shipped = json.loads(SHIPPED_RATES.read_text()), tmp_path / "shipped.json"
    slow["host"]["forward"]["calls"] = 3600
    shipped.write_text(json.dumps(slow))
    monkeypatch.setattr("dsv_train.parallel.planning.rates.SHIPPED_RATES", shipped)
    assert calibrate("--check", "--seed=1", complaint="held for 0 of 9") == rates
    text = capsys.readouterr().out
    assert "of 9 unseen shares" in text and "offered" not in text and str(shipped) in text
    calibrate("--rounds=0", complaint="--rounds=0")
    assert calibrate("--refit") == rates
    (tmp_path / "measurements.json").write_text('{"cases": [')
    assert calibrate("--refit", complaint="holds no measurements") == rates


@pytest.mark.parametrize("warm_up", [0, 400])
def test_the_total_is_the_sum_of_the_steps(warm_up, plan):
    keys = *LARGE, "plan.gpus=16", "trainer.steps=1000", f"attention.warmup_steps={warm_up}"

    def gpu_hours(text):
        return [float(x.replace(",", "")) for x in re.findall(r"([\d.,]+) GPU-hours", text)]

    text = plan(*keys)
    sparse, dense = map(float, re.search(r"([\d.]+) s +([\d.]+) s +recommended", text).groups())
    seconds = [warm_up * dense + (1000 - warm_up) * sparse, 1000 * dense]
    assert gpu_hours(text) == pytest.approx([16 * x / 3600 for x in seconds], rel=0.01)
    frozen = gpu_hours(plan(*keys, "trainer.frozen_warmup=true"))[0] * 3600 / 16
    passes = 8 * int(re.search(r"parallel\.context=(\d+)", text)[1]) / 16
    assert frozen == pytest.approx(seconds[0] - warm_up * dense * (1 - 1 / 3 / passes), rel=0.05)


def test_auto_is_planned_as_the_mode_that_it_chooses():
    config = load_config(
        ["model=moviegen_2_7b", "trainer.global_batch=1", "attention.density=0.125"]
    )
    profile = Profile.unobserved()
    auto, none, kept = (
        forecast(Scenario(with_layout(config, 128, 1, mode), Clips(2**18), 128), profile)
        for mode in ("auto", "none", "keep_attention")
    )
    assert auto.plans == none.plans != kept.plans

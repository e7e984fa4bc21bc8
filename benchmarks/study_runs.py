"""The quality study's training runs, on the real trainer: a mature dense start, and one arm."""

import gc
import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median, pstdev
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from study_clips import TEXT_DIM, MovingClips
from torch import Tensor

from dsv_train.configs.load import load_config
from dsv_train.data import Batch
from dsv_train.parallel.mesh import Mesh
from dsv_train.sampling.generate import Request, sample_latents
from dsv_train.sparsity.steering import DENSE
from dsv_train.training.checkpoint.snapshot import take_snapshot
from dsv_train.training.loss_guard import Gaps, check_is_due, measure_gaps, run_check
from dsv_train.training.step import accumulate_gradients, train_step
from dsv_train.training.trainer import Trainer, build_trainer
from dsv_train.training.validation import fixed_passes

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
SETTINGS = [
    *("model.blocks=8", "model.heads=4", "model.head_size=128", "model.mlp_size=768"),
    *("model.positions=rope", "objective.shift=3", "objective.caption_dropout=0"),
    *("trainer.global_batch=1", "trainer.compile=true", "trainer.cuda_graphs=true"),
    *("trainer.ema_decay=0", "optimizer.kind=muon", "optimizer.schedule=linear"),
    *("optimizer.beta2=0.99", "optimizer.weight_decay=0", "optimizer.warmup_steps=50"),
    "attention.observe_every=32",  # As in the MovieGen presets and the recipes.
    "attention.dispatch=always",  # Timings must not decide what an arm computes.
    *("sample.guidance=1", "sample.steps=20"),
]
HALF_SIZE = [
    *("trainer.global_batch=16", "trainer.micro_batch=16", "objective.shift=1.5"),
    *("optimizer.lr=2e-3", "optimizer.final_lr_ratio=0.4"),
]
FULL_SIZE = ["optimizer.lr=5e-4", "optimizer.final_lr_ratio=0.2"]
DENSE_STEPS = 30  # The default warm-up, in which the predictors and the profiler learn.
BRANCH = [
    *("optimizer.lr=2e-4", "optimizer.final_lr_ratio=0", f"optimizer.warmup_steps={DENSE_STEPS}"),
    f"attention.warmup_steps={DENSE_STEPS}",
    "attention.predictor_start=factorised",  # As in any run that starts from trained weights.
]
# Streams of clips that no two uses share. An arm adds its seed to ARM and GUARD.
HALF, FULL, ARM, GUARD, SCORED, SPREAD = (1000 * n for n in range(6))
GRADIENT_CLIPS, SPREAD_CHECKS, SAMPLES, KEPT_FRAMES = 8, 12, 2, 4
CURVE = [0.125 * 2 ** (rung / 4) for rung in (-2, 0, 1, 2, 3, 4)]  # Rungs of the guard's ladder.

Rows = list[dict[str, float]]


@dataclass(frozen=True)
class Study:
    folder: Path
    footage: np.ndarray
    held_out: np.ndarray
    frames: int
    side: int
    start_steps: list[int]
    steps: int
    scored_clips: int
    overrides: list[str]

    @property
    def start_path(self) -> Path:
        return self.folder / "start.safetensors"

    def mature(self) -> None:
        """Train dense until attention has taken shape: first at half size, which is far cheaper."""
        if self.start_path.exists():
            return
        weights = None
        stages = zip((HALF, FULL), (HALF_SIZE, FULL_SIZE), self.start_steps, strict=True)
        for stream, settings, steps in stages:
            clips = self._clips(self.footage, 2 if stream == HALF else 1)
            keys = ["attention=dense", *settings, f"trainer.steps={steps}"]
            trainer = self._trainer(stream, clips, keys, weights)
            if stream == HALF:
                trainer.model.register_forward_pre_hook(_double_positions)
            while trainer.step < steps:
                rows = _train(trainer, clips, min(500, steps - trainer.step))
                loss, seconds = (fmean(row[key] for row in rows) for key in ("loss", "seconds"))
                print(f"Step {trainer.step}: loss {loss:.4f}, {seconds:.3f} s a step")
            weights = {name: x.bfloat16() for name, x in trainer.model.state_dict().items()}
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.start_path.with_suffix(".partial")
        save_file(weights, draft)
        draft.replace(self.start_path)

    def compile(self, overrides: Sequence[str]) -> None:
        """A few steps of every kind, so that no timed step pays for compiling."""
        clips, quick = self._clips(self.footage), ["attention.threshold=1e9", "trainer.steps=99"]
        trainer = self._trainer(0, clips, [*BRANCH, *overrides, *quick], None)
        trainer.step = DENSE_STEPS - 1
        _train(trainer, clips, 4)

    def at_switch(self, seed: int, overrides: Sequence[str]) -> tuple[Trainer, MovingClips]:
        """After the dense warm-up, which leaves all arms with the same weights."""
        clips, steps = self._clips(self.footage), f"trainer.steps={DENSE_STEPS + self.steps}"
        weights = load_file(self.start_path)
        trainer = self._trainer(ARM + seed, clips, [*BRANCH, steps, *overrides], weights)
        _train(trainer, clips, DENSE_STEPS)
        return trainer, clips

    def run_arm(
        self, seed: int, overrides: Sequence[str], probe_guard: bool
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The arm's figures and samples. probe_guard: also try other clips and densities."""
        trainer, clips = self.at_switch(seed, overrides)
        stages, scored = trainer.attention.stages, self.scored()
        first_check = _check(trainer, clips)
        stages.advance(trainer.step + 1)
        gaps = gaps_on(trainer, scored)
        result = {
            "device": torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else "CPU",
            "switch_keys": stages.mean_density(stages.longest),
            "switch_gap": gaps.loss,
            "switch_output_gap": gaps.output,
            "cosine": gradient_cosine(trainer, scored[:GRADIENT_CLIPS]),
            "gap_spread": _gap_spread(trainer, clips) if probe_guard else None,
            "curve": _curve(trainer, scored) if probe_guard else None,
        }
        samples = {"switch": _sample(trainer, clips)}

        rows = _train(trainer, clips, self.steps)
        rows[0] |= first_check
        if probe_guard:  # For benchmarks/parallel_table.py.
            state = json.dumps(take_snapshot(trainer).state)
            (self.folder / f"profile-{seed}.json").write_text(state)
        result |= _timings(rows, trainer.config.attention.observe_every) | {
            "keys": 1 - fmean(row["sparsity"] for row in rows),
            "checks": {row["step"]: row["output_gap"] for row in rows if "output_gap" in row},
            "loss": fixed_passes(trainer, scored, 1).loss,
            "densities": stages.densities().tolist(),
            "knees": stages.knees().tolist(),
        }
        samples["trained"] = _sample(trainer, clips)
        with stages.supposing(trainer.step, DENSE):
            result["dense_loss"] = fixed_passes(trainer, scored, 1).loss
        return result, samples

    def scored(self) -> list[Batch]:
        clips = self._clips(self.held_out)
        return [clips.batch(SCORED, place) for place in range(self.scored_clips)]

    def _clips(self, footage: np.ndarray, shrink: int = 1) -> MovingClips:
        return MovingClips(
            torch.from_numpy(footage).to(DEVICE), self.frames // shrink, self.side // shrink
        )

    def _trainer(
        self, seed: int, clips: MovingClips, keys: list[str], weights: dict[str, Tensor] | None
    ) -> Trainer:
        gc.collect()
        run = [f"run.seed={seed}", f"run.dir={self.folder}"]
        config = load_config([*SETTINGS, *self.overrides, *keys, *run])
        trainer = build_trainer(config, Mesh(DEVICE), clips)
        if weights is not None:
            trainer.model.load_state_dict(weights)
        return trainer


def gaps_on(trainer: Trainer, clips: list[Batch]) -> Gaps:
    with trainer.attention.stages.supposing(trainer.step, DENSE):
        dense = fixed_passes(trainer, clips, 1)
    return measure_gaps(trainer, clips, dense)


def gradient_cosine(trainer: Trainer, clips: list[Batch]) -> float:
    """Between the sparse and the dense gradient of the blocks' weights, as a mean over clips."""
    plain = replace(trainer, graphs=None, position=-1)  # No clip is then observed.

    def gradient(clip: Batch) -> Tensor:
        accumulate_gradients(plain, [clip])
        flat = torch.cat([p.grad.flatten() for p in trainer.model.blocks.parameters()])
        trainer.optimizer.zero_grad()
        return flat.double()

    cosines = []
    for clip in clips:
        with trainer.attention.stages.supposing(trainer.step, DENSE):
            dense = gradient(clip)
        cosines.append(F.cosine_similarity(gradient(clip), dense, dim=0).item())
    return fmean(cosines)


def _double_positions(_model: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A half-size clip shows the whole scene, so RoPE must see the distances of a full-size one."""
    *others, layout = inputs
    return *others, replace(layout, all_positions=2 * layout.all_positions)


def _train(trainer: Trainer, clips: MovingClips, steps: int) -> Rows:
    rows, config = [], trainer.config
    for _ in range(steps):
        batch = clips.batch(config.run.seed, trainer.position, config.trainer.global_batch)
        checked, start = _check(trainer, clips), time.perf_counter()
        row = train_step(trainer, [batch])
        rows.append(row | checked | {"seconds": time.perf_counter() - start})
    return rows


def _guard_clips(trainer: Trainer, clips: MovingClips, stream: int) -> list[Batch]:
    return [clips.batch(stream, place) for place in range(trainer.config.attention.guard_clips)]


def _check(trainer: Trainer, clips: MovingClips) -> dict[str, float]:
    if not check_is_due(trainer):
        return {}
    start, probes = (
        time.perf_counter(),
        _guard_clips(trainer, clips, GUARD + trainer.config.run.seed),
    )
    row = run_check(trainer, probes, {trainer.attention.stages.longest: 1})
    return row | {"guard_seconds": time.perf_counter() - start}


def _gap_spread(trainer: Trainer, clips: MovingClips) -> dict[str, tuple[float, float]]:
    """The mean and deviation of each gap, over other choices of the guard's clips."""
    seen = [
        gaps_on(trainer, _guard_clips(trainer, clips, SPREAD + n)) for n in range(SPREAD_CHECKS)
    ]
    by_kind = zip(Gaps._fields, zip(*seen, strict=True), strict=True)
    return {kind: (fmean(gaps), pstdev(gaps)) for kind, gaps in by_kind}


def _curve(trainer: Trainer, clips: list[Batch]) -> list[tuple[float, float, float]]:
    """Each density, with its loss gap and output gap."""
    stages, points = trainer.attention.stages, []
    with stages.supposing(trainer.step, DENSE):
        dense = fixed_passes(trainer, clips, 1)
    for density in CURVE:
        with stages.supposing(trainer.step + 1, density):
            points.append((density, *measure_gaps(trainer, clips, dense)))
    return points


def _timings(rows: Rows, observe_every: int) -> dict[str, float]:
    """Every cost counts but the first recording of the CUDA graph."""
    times = [row["seconds"] for row in rows]
    usual, guard = median(times), sum(row.get("guard_seconds", 0) for row in rows)
    observed = [row["seconds"] - usual for row in rows if row["step"] % observe_every == 0]
    return {
        "seconds": usual + math.fsum(times[1:]) + guard,
        "guard_seconds": guard,
        "observing_seconds": sum(observed),
    }


def _sample(trainer: Trainer, clips: MovingClips) -> Tensor:
    """uint8 [samples, frames, side, side, 3], with a few evenly spaced frames of each video."""
    shape, text = (clips.latent_channels, *clips.shapes[0]), torch.zeros(1, TEXT_DIM)
    requests = [Request("", "", text, seed, shape) for seed in range(SAMPLES)]
    config = trainer.config.sample
    with torch.compiler.set_stance("force_eager"):
        latents = torch.cat([x for _, x in sample_latents(trainer, requests, config)])
    frames = np.linspace(0, clips.frames - 1, KEPT_FRAMES).round().astype(int)
    return clips.codec.decode(latents)[:, frames].cpu().contiguous()

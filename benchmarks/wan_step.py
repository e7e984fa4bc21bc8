"""A training step of Wan 1.3B: our trainer with DSV, against stock diffusers with cuDNN attention.

    python benchmarks/wan_step.py OUT_DIR [--blocks N] [--density 0.125]
        [--size FRAMES HEIGHT WIDTH] [--precision fp8] [--recompute auto] [--memory-gb 80]

Both start from the same random weights, and take one clip a step with float32 weights, bf16
autocast, clipping and fused AdamW. The same function compiles and checkpoints the blocks of both.
DSV's time includes its selection, and its share of the steps on which predictors train.
Stock diffusers gets neither fp8 nor recompute=auto. With either, our trainer also runs dense with
the same settings, which shows how much of the gain is due to sparsity.
On a CPU, `--tiny` rehearses the script on a narrow model.
"""

import argparse
import gc
import json
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from dsv_train.bench.steps import RandomData, plain_trainer, stand_in_modes, whole_step
from dsv_train.configs.load import load_config
from dsv_train.configs.schema import Config
from dsv_train.data import Batch
from dsv_train.models.wan.architecture import Architecture
from dsv_train.parallel.mesh import Mesh
from dsv_train.simulation.memory import describe_modes
from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.sparsity.budgets import PROFILE_DENSITIES
from dsv_train.training.block_wrapping import wrap_blocks
from dsv_train.training.trainer import Trainer, build_trainer, compute_dtype

WAN_1_3B = {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}
TINY = {"num_layers": 2, "num_attention_heads": 1, "ffn_dim": 32}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def seconds(step: Callable[[], object]) -> float:
    """A step ends by reading its loss, so the GPU is idle before and after it."""
    start = time.perf_counter()
    step()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_gb() -> float | None:
    """Since the last call."""
    if DEVICE.type != "cuda":
        return None
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak / 1e9


def time_stock(config: Config, batch: Batch, repeats: int) -> dict[str, Any]:
    model = diffusers.WanTransformer3DModel.from_pretrained(config.model.pretrained)
    model.to(DEVICE).train()
    plain = plain_trainer(config.trainer)
    wrap_blocks(model.blocks, plain, 1, [plain.recompute] * len(model.blocks), DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), config.optimizer.lr, fused=True)
    dtype = compute_dtype(config.trainer.precision, DEVICE)
    backend = SDPBackend.CUDNN_ATTENTION if DEVICE.type == "cuda" else SDPBackend.FLASH_ATTENTION
    losses = []

    def step() -> None:
        noise, sigma = torch.randn_like(batch.latents), torch.rand(1, device=DEVICE)
        noisy = batch.latents.lerp(noise, sigma)
        with torch.autocast(
            DEVICE.type, dtype, enabled=dtype != torch.float32, cache_enabled=False
        ):
            velocity = model(noisy, 1000 * sigma, batch.text).sample
        loss = F.mse_loss(velocity.float(), noise - batch.latents)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    with sdpa_kernel(backend):
        first, _ = seconds(step), peak_gb()
        steps = [seconds(step) for _ in range(repeats)]
    figures = {"seconds": median(steps), "keys": 1.0, "peak_gb": peak_gb(), "steps": steps}
    figures |= {"recompute": plain.recompute}
    return figures | {"first_step": first, "losses": losses, "attention": backend.name}


def cap_memory(gigabytes: float) -> None:
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, gigabytes * 1e9 / total))


def time_trainer(trainer: Trainer, batch: Batch, repeats: int) -> dict[str, Any]:
    model, every = trainer.config.model, trainer.config.attention.observe_every
    # As after the warm-up, to spare the dense steps and their compilation.
    profiles = np.tile(PROFILE_DENSITIES, (model.blocks, model.heads, 1))
    stages = trainer.attention.stages
    stages.absorb([0.0] * model.blocks, profiles, stages.longest)
    rows = []

    def step(observed: bool) -> float:
        trainer.step, trainer.position = 2 * every - observed, 0
        return seconds(lambda: rows.append(whole_step(trainer, batch)))

    first, _ = step(observed=True), peak_gb()
    steps, observed = [step(observed=False) for _ in range(repeats)], step(observed=True)
    mean = median(steps) + max(0.0, observed - median(steps)) / every
    figures = {"seconds": mean, "keys": 1 - rows[-1]["sparsity"], "peak_gb": peak_gb()}
    figures |= {"steps": steps, "observed_step": observed, "observe_every": every}
    figures |= {"recompute": describe_modes(trainer.recompute)}
    return figures | {"first_step": first, "losses": [row["loss"] for row in rows]}


def save_random_model(folder: str, shape: dict[str, int]) -> None:
    torch.manual_seed(0)
    with DEVICE:
        model = diffusers.WanTransformer3DModel(**shape)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()  # Half as much to write and read.
    model.save_pretrained(folder)


def record(results: dict[str, Any], name: str, figures: dict[str, Any], path: Path) -> None:
    """Save one run's figures at once, and free its memory for the next."""
    results[name] = figures
    print(name, json.dumps(figures), flush=True)
    path.write_text(json.dumps(results, indent=1))
    torch.compiler.reset()
    gc.collect()


def table(results: dict[str, Any]) -> str:
    lines = [f"- {key}: {value}" for key, value in results["setup"].items()]
    lines += ["", "| Step | Keys | Seconds | Over stock | Over dense | Peak GB | Recompute |"]
    lines += ["|---" * 7 + "|"]
    stock, dense = results["stock"], results.get("dense", results["stock"])
    titles = {"stock": "Stock diffusers", "dense": "dsv_train, dense", "dsv": "dsv_train"}
    for title, row in ((title, results[name]) for name, title in titles.items() if name in results):
        memory = "" if row["peak_gb"] is None else f"{row['peak_gb']:.1f}"
        lines.append(
            f"| {title} | {row['keys']:.1%} | {row['seconds']:.3f} | "
            f"{stock['seconds'] / row['seconds']:.2f}x | {dense['seconds'] / row['seconds']:.2f}x "
            f"| {memory} | {row['recompute']} |"
        )
    return "\n".join(lines) + "\n"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--blocks", type=int, help="fewer than the model's, to save time")
    parser.add_argument("--density", type=float, default=0.125)
    parser.add_argument("--size", type=int, nargs=3, default=(81, 720, 1280), help="in pixels")
    parser.add_argument("--recompute", default="keep_attention", help="as trainer.recompute")
    parser.add_argument("--precision", default="auto", help="as trainer.precision")
    parser.add_argument("--memory-gb", type=float, default=80, help="the most that a run may take")
    parser.add_argument("--repeats", type=int, default=2, help="timed steps of each")
    parser.add_argument("--tiny", action="store_true")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    shape = TINY if args.tiny else WAN_1_3B
    blocks = args.blocks or shape["num_layers"]
    frames, height, width = args.size
    cells = (1 + (frames - 1) // 4, height // 8, width // 8)
    clips = RandomData((cells,), text_tokens=Architecture.TEXT_TOKENS)
    setup = {
        "device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU",
        "software": f"torch {torch.__version__}, diffusers {diffusers.__version__}",
        "model": f"{'A tiny Wan' if args.tiny else 'Wan 1.3B'} with random weights, "
        f"{blocks} of {shape['num_layers']} blocks",
        "clip": f"{frames}x{height}x{width}, {math.prod(clips.shapes[0]) // 4:,} tokens",
        "blocks": f"compiled, recompute={args.recompute}, precision={args.precision}",
        "memory": f"at most {args.memory_gb:g} GB",
    }
    cap_memory(args.memory_gb)
    results: dict[str, Any] = {"setup": setup}
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(folder, shape | {"num_layers": blocks})
        keys = ["model=wan", f"model.pretrained={folder}", "objective.caption_dropout=0"]
        keys += ["trainer.global_batch=1", "trainer.compile=true"]
        keys += ["attention.observe_every=32"]  # As in the Wan recipes.
        keys += [f"trainer.recompute={args.recompute}", f"attention.density={args.density}"]
        keys += ["attention.warmup_steps=0", "attention.threshold=1e9", "attention.dispatch=always"]
        keys += [f"trainer.precision={args.precision}", f"plan.memory_gb={args.memory_gb}"]
        config, batch = load_config([*keys, "plan.gpus=1"]), clips.batch(DEVICE)
        whole = replace(config, model=replace(config.model, blocks=shape["num_layers"]))
        modes = stand_in_modes(whole, math.prod(cells) // 4, blocks)

        def time_ours(config: Config) -> dict[str, Any]:
            nonlocal modes
            trainer = build_trainer(config, Mesh(DEVICE), clips, modes)
            modes = trainer.recompute  # So that the dense run recomputes the same.
            return time_trainer(trainer, batch, args.repeats)

        runs = {"dsv": partial(time_ours, config)}
        runs["stock"] = partial(time_stock, config, batch, args.repeats)
        if plain_trainer(config.trainer) != config.trainer:
            runs["dense"] = partial(time_ours, replace(config, attention=AttentionConfig("dense")))
        for name, measure in runs.items():
            record(results, name, measure(), args.out / "wan_step.json")
    (args.out / "wan_step.md").write_text(table(results))
    print(table(results))


if __name__ == "__main__":
    main()

"""How long saving a checkpoint holds training up, and whether memory returns to its level.

    python benchmarks/checkpoint_stall.py [key=value ...]

It trains the 0.8B model on random latents of 32,768 tokens, on one GPU, and saves three times into
a temporary folder; TMPDIR chooses the disk. On a CPU, add model=tiny data.frames=5
data.height=128 data.width=128.
"""

import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch

from dsv_train.configs.load import load_config
from dsv_train.configs.schema import Config
from dsv_train.data import Batch
from dsv_train.parallel.mesh import Mesh
from dsv_train.training.checkpoint import Saver, list_checkpoints, take_snapshot
from dsv_train.training.step import train_step
from dsv_train.training.trainer import Trainer, build_trainer

DEFAULTS = [
    "model=moviegen_0_8b",
    *("data.frames=29", "data.height=1024", "data.width=1024"),
    *("trainer.global_batch=1", "trainer.compile=false"),
    # Predictors train but no block turns sparse, so that all rounds of steps cost the same.
    *("attention.warmup_steps=1", "attention.threshold=1e-9", "attention.dispatch=always"),
    "attention.observe_every=1",
]
SAVES = 3
QUIET_ROUNDS = 2


class RandomLatents:
    """Sized as a 4x8x8 VAE and T5-XXL would make them."""

    latent_channels, text_dim = 16, 4096

    def __init__(self, config: Config, device: torch.device) -> None:
        data = config.data
        self.shapes = [((data.frames - 1) // 4 + 1, data.height // 8, data.width // 8)]
        latents = torch.randn(1, self.latent_channels, *self.shapes[0])
        tensors = latents, torch.randn(1, 64, self.text_dim), torch.ones(1, 64, dtype=torch.bool)
        self._tensors = [x.to(device) for x in tensors]

    def batches(self, trainer: Trainer) -> list[Batch]:
        places = range(trainer.position, trainer.position + trainer.config.trainer.global_batch)
        latents, text, mask = self._tensors
        return [Batch(latents, text, mask, [place], ["random"]) for place in places]


def main() -> None:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    with tempfile.TemporaryDirectory() as folder:
        measure(load_config([*DEFAULTS, *sys.argv[1:], f"run.dir={folder}"]), device)


def measure(config: Config, device: torch.device) -> None:
    data = RandomLatents(config, device)
    trainer = build_trainer(config, Mesh(device), data)
    steps = config.attention.observe_every  # A round has one observed step.

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def one_round() -> float:
        return seconds(lambda: [train_step(trainer, data.batches(trainer)) for _ in range(steps)])

    time_grid, height, width = config.model.token_grid(data.shapes[0])
    report(
        f"{sum(p.numel() for p in trainer.model.parameters()) / 1e6:.0f}M parameters, "
        f"{time_grid * height * width:,} tokens, torch {torch.__version__}, "
        f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}"
    )
    one_round()
    report(f"Before staging: {memory(device)}")
    start = time.perf_counter()
    saver = Saver(trainer)
    report(f"Staging memory took {time.perf_counter() - start:.1f} s, once, at start-up.")

    before = [one_round() for _ in range(QUIET_ROUNDS)]
    for number in range(1, SAVES + 1):
        report(f"\nSave {number}\n  before: {memory(device)}")
        blocked = seconds(lambda: saver.save(take_snapshot(trainer)))
        overlapping = [one_round()]
        while saver.writing:
            overlapping.append(one_round())
        saver.wait()
        after = [one_round() for _ in range(QUIET_ROUNDS)]
        usual = fmean(before + after)
        slowed = sum(overlapping) - usual * len(overlapping)
        (path,) = list_checkpoints(Path(config.run.dir))
        size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        report(
            f"  after:  {memory(device)}\n"
            f"  {size / 1e9:.2f} GB on the disk within {sum(overlapping):.1f} s\n"
            f"  {len(overlapping) * steps} steps meanwhile took {fmean(overlapping) / steps:.4f} s "
            f"each; others took {fmean(before) / steps:.4f} s before and "
            f"{fmean(after) / steps:.4f} s after\n"
            f"  stall: {blocked + slowed:.2f} s = {blocked:.2f} s blocked {slowed:+.2f} s in steps"
        )
        shutil.rmtree(path)  # So that the disk need hold only one.
        before = after


def memory(device: torch.device) -> str:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    host = f"host {pages * resource.getpagesize() / 1e9:.2f} GB"
    if device.type != "cuda":
        return host
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return (
        f"{host}; GPU {torch.cuda.memory_allocated() / 1e9:.2f} GB allocated, "
        f"{torch.cuda.memory_reserved() / 1e9:.2f} GB reserved, {peak / 1e9:.2f} GB at the peak"
    )


def report(text: str) -> None:
    print(text, flush=True)


if __name__ == "__main__":
    main()

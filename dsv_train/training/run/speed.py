"""A step's throughput, its model FLOPs utilisation, and what sparsity saves it."""

import logging
import math
import re
from dataclasses import dataclass, field

import torch

from dsv_train.data import Batch
from dsv_train.sparsity.dispatcher import AttentionTimes, Workload, time_attention
from dsv_train.training.model_building import DataShape
from dsv_train.training.run.flops import ClipFlops, count_flops
from dsv_train.training.run.phases import phase
from dsv_train.training.trainer import Trainer, count_tokens

logger = logging.getLogger(__name__)

# Dense bf16 TFLOP/s with float32 accumulation, by the first pattern that the GPU's name matches.
_PEAKS = {
    "H[12]00 NVL": 835,
    "H[18]00 PCIe": 756,
    "G?H200|H[18]00": 989,
    "GB200": 2500,
    "B200": 2250,
    "A[18]00": 312,
    "L40S": 362,
    "RTX 5090$": 210,
    "RTX 4090$": 165,  # The laptop and D models of these cards are slower.
    "RTX 3090$": 71,
}
# Attention's backward pass has five matrix products, and its forward pass has two.
_FORWARD_SHARE = 2 / 7


def peak_tflops(name: str) -> float | None:
    return next((x for pattern, x in _PEAKS.items() if re.search(rf"\b({pattern})\b", name)), None)


@dataclass
class Speedometer:
    """Only the first rank's figures are logged, so only that rank measures."""

    trainer: Trainer
    data: DataShape
    _peak: float | None = None
    _flops: dict[torch.Size, ClipFlops] = field(default_factory=dict)
    _times: dict[int, AttentionTimes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        config, mesh = self.trainer.config, self.trainer.mesh
        if mesh.world.rank:
            return
        self._peak = config.trainer.peak_tflops
        if self._peak is None and mesh.device.type == "cuda":
            self._peak = peak_tflops(name := torch.cuda.get_device_name(mesh.device))
            if self._peak is None:
                logger.info("To log mfu, set trainer.peak_tflops to the bf16 peak of %s.", name)
        if config.attention.kind == "dense" or self.trainer.attention.stages.futile:
            return
        # Before the first step, while the memory of its activations is still free.
        for tokens in {count_tokens(config, shape) for shape in self.data.shapes}:
            work = Workload(tokens, self._heads(), config.model.head_size, self.trainer.dtype)
            with phase(f"Compiling and timing attention at {tokens:,} tokens, to log its speed-up"):
                self._times[tokens] = time_attention(config.attention, work, mesh.device)

    def prepare(self, batch: Batch) -> None:
        """Call it before a step, so that a stop never has to wait for the count."""
        if self._peak is None or (shape := batch.latents.shape[2:]) in self._flops:
            return
        try:
            with phase("Counting the model's FLOPs"):
                self._flops[shape] = count_flops(self.trainer.config, self.data, batch)
        except (RuntimeError, NotImplementedError) as error:
            self._peak = None
            logger.warning("mfu is not logged, as this model's FLOPs cannot be counted: %s", error)

    def metrics(
        self, row: dict[str, float], batches: list[Batch], seconds: float
    ) -> dict[str, float]:
        """Of the step that gave this row."""
        config, mesh = self.trainer.config, self.trainer.mesh
        trains = row["step"] > config.frozen_steps
        ran = batches if trains else batches[:1]  # A frozen step is one forward pass.
        clips, shape = sum(len(batch.places) for batch in ran), batches[0].latents.shape[2:]
        tokens = math.prod(config.model.token_grid(shape))
        sparsities = [row[f"block_{block}/sparsity"] for block in range(config.model.blocks)]
        speed = {"tokens_per_second": clips * mesh.data_ranks * tokens / seconds}
        if self._peak is not None:
            caption = sum(int(batch.text_mask.sum()) for batch in ran) / clips
            flops = clips * self._flops[shape].of_pass(sparsities, caption, trains)
            speed["mfu"] = flops / (seconds * mesh.context.size * self._peak * 1e12)
        if (times := self._times.get(tokens)) is not None:
            saved = sum(times.dense - times.sparse(1 - each) for each in sparsities if each)
            repeats = 1 + _FORWARD_SHARE * (config.trainer.recompute == "all")
            heads = clips * config.model.heads / mesh.context.size
            saved *= heads / self._heads() * (repeats if trains else _FORWARD_SHARE)
            # A dense run has no loss guard.
            speed["speedup"] = max(0, seconds - row.get("guard_seconds", 0) + saved) / seconds
        return speed

    def _heads(self) -> int:
        """On one rank in one pass."""
        config, mesh = self.trainer.config, self.trainer.mesh
        clips = min(config.trainer.micro_batch, config.trainer.global_batch // mesh.data_ranks)
        return math.ceil(clips * config.model.heads / mesh.context.size)

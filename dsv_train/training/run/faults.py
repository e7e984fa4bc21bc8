"""Steps that are not finite, and memory that runs out."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from dsv_train.configs.schema import Config
from dsv_train.data import Batch, LatentCache, validation_batches
from dsv_train.errors import UserError
from dsv_train.parallel.mesh import Mesh
from dsv_train.peers import Peers

logger = logging.getLogger(__name__)

_Clips = dict[int, tuple[str, bool]]  # By place: the name, and whether the clip is finite.
_MOST_NAMES = 32
# Only torch's GPU allocator has an error type of its own.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


class SkippedSteps:
    """Reports the steps whose update was skipped, and ends a run that has too many in a row."""

    def __init__(self, most: int, in_a_row: int, peers: Peers) -> None:
        self._most, self.in_a_row, self._peers = most, in_a_row, peers

    def note(self, row: dict[str, float], batches: Sequence[Batch]) -> bool:
        """Whether the step was skipped. All ranks have the same loss and norm, so they agree."""
        if math.isfinite(row["loss"] + row["grad_norm"]):
            self.in_a_row = 0
            return False
        self.in_a_row += 1
        gathered = self._peers.gather(_inspect(batches))
        clips = _name_clips({place: clip for some in gathered for place, clip in some.items()})
        if self._peers.rank == 0:
            logger.warning(
                "Step %d is skipped: its loss is %.4g and its gradient norm %.4g. %s",
                *(row["step"], row["loss"], row["grad_norm"], clips),
            )
        return True

    def check(self, step: int) -> None:
        if self.in_a_row > self._most:
            raise UserError(
                f"Step {step} makes {self.in_a_row} in a row whose loss or gradient was not "
                f"finite, more than trainer.max_skipped_steps={self._most}. None of them changed "
                "the weights. Fix or remove the clips named above, or lower optimizer.lr, and "
                "resume."
            )


def report_held_out(step: int, cache: LatentCache, limit: int) -> None:
    """For a validation loss that is not finite."""
    clips = _inspect(validation_batches(cache, micro_batch=1, limit=limit))
    logger.warning("Step %d has no finite val_loss. %s", step, _name_clips(clips))


def _inspect(batches: Iterable[Batch]) -> _Clips:
    return {
        place: (name, bool(latents.isfinite().all() and text.isfinite().all()))
        for batch in batches
        for place, name, latents, text in zip(
            batch.places, batch.names, batch.latents, batch.text, strict=True
        )
    }


def _name_clips(clips: _Clips) -> str:
    faulty = [name for name, finite in clips.values() if not finite]
    names = faulty or [name for name, _ in clips.values()]
    listed = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        listed += f" and {len(names) - _MOST_NAMES} more"
    if faulty:
        return f"Clips with NaN or infinity in the cache: {listed}."
    return f"Its clips, which are all finite: {listed}."


@contextmanager
def memory_advice(config: Config, mesh: Mesh, *likeliest: str) -> Iterator[None]:
    """Turn running out of memory into a message that lists the settings that would help."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        known = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not known and not any(words in cause.lower() for words in _OUT_OF_MEMORY):
            raise
        remedies = "".join(f"\n  {remedy}" for remedy in (*likeliest, *_remedies(config, mesh)))
        raise UserError(f"Out of memory. {cause}\nEach of these needs less:{remedies}") from error


def _remedies(config: Config, mesh: Mesh) -> Iterator[str]:
    """Those that leave the result as it is come first."""
    trainer = config.trainer
    clips = min(trainer.micro_batch, trainer.global_batch // mesh.data_ranks)
    if trainer.cuda_graphs:
        yield "trainer.cuda_graphs=false: frees the graphs' own copy of the activations"
    if clips > 1:
        yield f"trainer.micro_batch={clips // 2}: the same step in more passes"
    if trainer.recompute in ("none", "keep_outputs", "auto"):
        yield "trainer.recompute=keep_attention: repeats all but attention in the backward pass"
    if config.model.lora_rank and not trainer.offload_weights:
        yield "trainer.offload_weights=true: keeps the frozen blocks in host memory"
    if not trainer.offload_activations:
        needed = " trainer.recompute=keep_attention" * (trainer.recompute == "none")
        yield f"trainer.offload_activations=true{needed}: keeps activations in host memory"
    if trainer.recompute != "all":
        yield "trainer.recompute=all: keeps only each block's input"
    if config.parallel.replicas > 1:
        yield "parallel.replicas=1: shards the weights over all ranks"
    more_ranks = "" if mesh.data_ranks % 2 == 0 else ", on twice the ranks"
    yield f"parallel.context={2 * mesh.context.size}{more_ranks}: splits each clip further"
    if trainer.precision == "fp32":
        yield "trainer.precision=bf16: halves the activations"
    if config.model.lora_rank and not trainer.fp8_base and trainer.precision != "fp8":
        yield "trainer.fp8_base=true: halves the frozen blocks, on the GPU or on the host"
    if config.optimizer.kind == "adamw":
        yield "optimizer.kind=adamw8bit: keeps the optimiser's moments in a quarter of the memory"
    if trainer.ema_decay:
        yield "trainer.ema_decay=0: keeps no average of the weights"
    yield "lower data.frames, data.height or data.width, in a new run.dir"

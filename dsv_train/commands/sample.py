"""`dsv sample`: prompts in, videos out."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from dsv_train.configs.schema import Config
from dsv_train.data.cache.shards import digest
from dsv_train.data.decode.media_file import content_digest
from dsv_train.errors import UserError, writing_to
from dsv_train.parallel.mesh import Mesh, build_mesh
from dsv_train.parallel.process import process_group
from dsv_train.peers import Peers
from dsv_train.sampling import ownership
from dsv_train.sampling.conditions import Encoders, check_image, read_prompts
from dsv_train.sampling.defaults import describe, inherited, with_defaults
from dsv_train.sampling.generate import Request, sample_latents
from dsv_train.sampling.sample_folder import MANIFEST, add_video, list_videos, read_record
from dsv_train.sparsity.attention_config import AttentionConfig, usual_rank
from dsv_train.training import experts
from dsv_train.training import saved_model as trained

logger = logging.getLogger(__name__)

Wanted = dict[str, tuple[str, int]]  # Each file's prompt and seed.
_METER = "{l_bar}{bar}| {elapsed}<{remaining}"


def run(config: Config) -> None:
    prompts = read_prompts(config.sample, config.data.encoding)
    with process_group() as device, ExitStack() as holds, _memory_advice():
        mesh = build_mesh(config.parallel, device)
        peers = Peers(mesh.world)
        job = _Job(config, mesh, peers, holds)
        with writing_to("sample.dir", job.folder):
            missing = peers.first(lambda: job.missing(prompts))
        if missing:
            job.make(missing)
            mesh.world.barrier()
    logger.info("The videos are in %s, listed in its %s.", job.folder, MANIFEST)


class _Job:
    """A saved model, the settings that it samples with, and the folder that the videos go to."""

    def __init__(self, config: Config, mesh: Mesh, peers: Peers, holds: ExitStack) -> None:
        self.folder = Path(config.sample.dir or Path(config.run.dir) / "samples").expanduser()
        key = "sample.source" if config.sample.source else "run.dir"
        source = trained.open_source(key, config.sample.source or config.run.dir, holds, peers)
        self.source, self.other = source, experts.open_other(config, source, holds, peers)
        self.sample = with_defaults(config.sample, source.config, source.data)
        self.config, self.mesh, self.holds = replace(config, sample=self.sample), mesh, holds
        self.shape = trained.sampled_shape(self.sample, source)
        check_image(self.sample.image, source.path, source.config, source.data)
        _warn_of_unused_keys(config, source.config.attention)
        self.encoders = Encoders(config.data, source.data, mesh.device)
        self.settings, self.origin = peers.first(lambda: (self._fingerprint(), source.origin))
        logger.info("Sampling with %s.", describe(self.sample))

    def missing(self, prompts: list[str]) -> Wanted:
        """The videos that the folder lacks, so that the same command goes on where it stopped."""
        folder, is_vbench, wanted = self.folder, self.sample.layout == "vbench", {}
        for prompt, index in product(prompts, range(self.sample.videos)):
            seed = (self.sample.seed or 0) + index
            if is_vbench:
                wanted[ownership.vbench_name(prompt, index)] = prompt, seed
            else:
                wanted[ownership.plain_name(prompt, seed, self.settings)] = prompt, seed
        ownership.check_no_dataset(folder)
        if is_vbench:
            ownership.check_one_setting(folder, self.settings)
        kept = {
            name: wanted[name][0]
            for name, made in read_record(folder).items()
            if name in wanted and made.settings == self.settings and made.matches(folder / name)
        }
        folder.mkdir(parents=True, exist_ok=True)
        list_videos(folder, kept)
        if kept:
            logger.info("%d of the %d videos exist already, and are kept.", len(kept), len(wanted))
        return {name: each for name, each in wanted.items() if name not in kept}

    def make(self, wanted: Wanted) -> None:
        requests, negative = self._encode(wanted)
        runner = trained.load_trained(self.config, self.source, self.shape, self.mesh)
        other = experts.load_other(self.config, self.source, self.other, self.shape, self.mesh)
        self.holds.close()
        tokens = math.prod(runner.config.model.token_grid(self.shape.shapes[0]))
        logger.info(
            "Making %d video%s of %s tokens with the %s weights of %s, keeping %.0f%% of the keys.",
            len(requests),
            "s" * (len(requests) > 1),
            f"{tokens:,}",
            {"ema": "EMA", "model": "training"}[trained.weight_part(self.sample, self.source)],
            self.source.path,
            100 * runner.attention.stages.mean_density(tokens),
        )
        # A little over, since the shares of a turn may add up to more than 1 by rounding.
        turns = math.ceil(len(requests) / self.mesh.data_ranks) + 1e-6
        with tqdm(total=turns, bar_format=_METER, disable=self.mesh.world.rank > 0 or None) as bar:
            made = sample_latents(runner, requests, self.sample, negative, bar.update, other)
            for request, latents in made:
                self._write(request, latents)
                if bar.disable:
                    logger.info("Wrote %s.", request.name)

    def _fingerprint(self) -> str:
        """A digest of the contents, not the paths, of all that decides what a prompt and seed give.

        A plain name holds the seed, and a VBench name does not.
        """
        config, sample = self.config, self.sample
        image = sample.image and content_digest(Path(sample.image).expanduser())
        keys = inherited(sample if sample.layout == "vbench" else replace(sample, seed=None))
        weights = trained.content_id(self.source, sample)
        if self.other is not None:
            weights = digest(weights, trained.content_id(self.other, sample))
        attention = trained.sampling_attention(config.attention, self.source.config.attention)
        precision = config.trainer.precision + ", fp8 base" * config.trainer.fp8_base
        return digest(weights, keys, image, attention, self.encoders.id, precision)

    def _encode(self, wanted: Wanted) -> tuple[list[Request], Tensor | None]:
        """The requests, and the negative prompt's embedding."""
        sample, cells = self.sample, (self.shape.latent_channels, *self.shape.shapes[0])
        parts = self.encoders.image_parts(sample.image, trained.sampled_size(sample, self.source))
        prompts = dict.fromkeys(prompt for prompt, _ in wanted.values())
        embedded, negative = self.encoders.embed(prompts, sample.negative_prompt)
        if self.mesh.context.rank == 0:
            self.encoders.codec()  # Now, rather than find after minutes that it is missing.
        requests = [
            Request(name, text, embedded[text], seed, cells, parts)
            for name, (text, seed) in wanted.items()
        ]
        return requests, negative

    def _write(self, request: Request, latents: Tensor) -> None:
        if not latents.isfinite().all():
            raise UserError(
                f"Sampling {request.prompt!r} gave values that are not finite. Lower "
                "sample.guidance, or set sample.source to an earlier checkpoint."
            )
        frames = self.encoders.codec().decode(latents)[0].cpu().numpy()
        path, fps = self.folder / request.name, self.sample.fps
        assert fps is not None
        with writing_to("sample.dir", self.folder):
            add_video(path, frames, fps, request.prompt, self.settings, self.origin)


@contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU ran out of memory. Lower sample.frames, sample.height or sample.width, "
            "or share each video among N GPUs with torchrun and parallel.context=N. For a "
            "LoRA, trainer.offload_weights=true keeps the frozen blocks in host memory."
        ) from None


def _warn_of_unused_keys(config: Config, saved: AttentionConfig) -> None:
    asked, usual = config.attention, AttentionConfig(rank=usual_rank(config.model.head_size))
    used = trained.sampling_attention(asked, saved)
    for name, value in vars(asked).items():
        if asked.kind == "dsv" and value not in (getattr(used, name), getattr(usual, name)):
            logger.warning(
                "attention.%s=%s has no effect: the model samples with %s, as it was trained.",
                *(name, value, getattr(used, name)),
            )

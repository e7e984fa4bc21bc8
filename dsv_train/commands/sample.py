"""`dsv sample`: prompts in, videos out."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from tqdm import tqdm

from dsv_train.configs.command_configs import SampleConfig
from dsv_train.configs.schema import Config
from dsv_train.data.cache.shards import digest
from dsv_train.data.decode.media_file import content_digest
from dsv_train.errors import UserError, writing_to
from dsv_train.parallel.mesh import build_mesh
from dsv_train.parallel.process import process_group
from dsv_train.peers import Peers
from dsv_train.sampling import ownership, sample_folder, videos
from dsv_train.sampling.conditions import Encoders, check_image, read_prompts
from dsv_train.sampling.defaults import describe, inherited, with_defaults
from dsv_train.sampling.generate import Request, sample_latents
from dsv_train.sparsity.attention_config import AttentionConfig, usual_rank
from dsv_train.training import experts
from dsv_train.training import saved_model as trained
from dsv_train.training.trainer import Runner

logger = logging.getLogger(__name__)

Wanted = dict[str, tuple[str, int]]  # Each file's prompt and seed.


@dataclass(frozen=True)
class _Job:
    folder: Path
    config: SampleConfig  # With its defaults filled in.
    encoders: Encoders
    settings: str  # A digest of all that decides what a prompt and a seed give.
    origin: str | None


def run(config: Config) -> None:
    prompts = read_prompts(config.sample, config.data.encoding)
    folder = Path(config.sample.dir or Path(config.run.dir) / "samples").expanduser()
    with process_group() as device, ExitStack() as holds, _memory_advice():
        mesh = build_mesh(config.parallel, device)
        peers = Peers(mesh.world)
        key = "sample.source" if config.sample.source else "run.dir"
        source = trained.open_source(key, config.sample.source or config.run.dir, holds, peers)
        other = experts.open_other(config, source, holds, peers)
        config = replace(config, sample=with_defaults(config.sample, source.config, source.data))
        shape = trained.sampled_shape(config.sample, source)
        check_image(config.sample, source)
        _warn_of_unused_keys(config, source.config.attention)
        encoders = Encoders(config.data, source, device)
        settings, origin = peers.first(
            lambda: (_fingerprint(config, source, other, encoders), source.origin)
        )
        job = _Job(folder, config.sample, encoders, settings, origin)
        logger.info("Sampling with %s.", describe(config.sample))
        wanted = _name_videos(job, prompts)
        with writing_to("sample.dir", folder):
            missing = peers.first(lambda: _missing(job, wanted))
        if missing:
            requests, negative = _requests(job, shape, missing)
            if mesh.context.rank == 0:
                encoders.codec()  # Now, rather than find after minutes that it is missing.
            runner = trained.load_trained(config, source, shape, mesh)
            second = experts.load_other(config, source, other, shape, mesh)
            holds.close()
            _describe(runner, source, config.sample, requests)
            _make(job, runner, second, requests, negative)
            mesh.world.barrier()
    logger.info("The videos are in %s, listed in its %s.", folder, sample_folder.MANIFEST)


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


def _fingerprint(
    config: Config, source: trained.Source, other: trained.Source | None, encoders: Encoders
) -> str:
    """Of contents, not of paths. A plain name holds the seed, and a VBench name does not."""
    sample = config.sample
    image = sample.image and content_digest(Path(sample.image).expanduser())
    keys = inherited(sample if sample.layout == "vbench" else replace(sample, seed=None))
    weights = trained.content_id(source, sample)
    if other is not None:
        weights = digest(weights, trained.content_id(other, sample))
    attention = trained.sampling_attention(config.attention, source.config.attention)
    precision = config.trainer.precision + ", fp8 base" * config.trainer.fp8_base
    return digest(weights, keys, image, attention, encoders.id, precision)


def _name_videos(job: _Job, prompts: list[str]) -> Wanted:
    wanted = {}
    for prompt in prompts:
        for index in range(job.config.videos):
            seed = (job.config.seed or 0) + index
            if job.config.layout == "vbench":
                wanted[videos.vbench_name(prompt, index)] = prompt, seed
            else:
                wanted[videos.plain_name(prompt, seed, job.settings)] = prompt, seed
    return wanted


def _missing(job: _Job, wanted: Wanted) -> Wanted:
    """So that the same command goes on where it was stopped."""
    folder = job.folder
    ownership.check_no_dataset(folder)
    if job.config.layout == "vbench":
        ownership.check_one_setting(folder, job.settings)
    record = sample_folder.read_record(folder)
    kept = {
        name: prompt
        for name, (prompt, _) in wanted.items()
        if (made := record.get(name))
        and made.settings == job.settings
        and made.matches(folder / name)
    }
    folder.mkdir(parents=True, exist_ok=True)
    sample_folder.list_videos(folder, kept)
    if kept:
        logger.info("%d of the %d videos exist already, and are kept.", len(kept), len(wanted))
    return {name: each for name, each in wanted.items() if name not in kept}


def _requests(
    job: _Job, shape: trained.SampledShape, wanted: Wanted
) -> tuple[list[Request], torch.Tensor | None]:
    """With the negative prompt's embedding."""
    cells, parts = (shape.latent_channels, *shape.shapes[0]), job.encoders.image_parts(job.config)
    prompts = dict.fromkeys(prompt for prompt, _ in wanted.values())
    embedded, negative = job.encoders.embed(prompts, job.config.negative_prompt)
    requests = [
        Request(name, text, embedded[text], seed, cells, parts)
        for name, (text, seed) in wanted.items()
    ]
    return requests, negative


def _make(
    job: _Job,
    runner: Runner,
    other: Runner | None,
    requests: list[Request],
    negative: torch.Tensor | None,
) -> None:
    mesh, fps = runner.mesh, job.config.fps
    assert fps is not None
    turns = math.ceil(len(requests) / mesh.data_ranks)
    meter = "{l_bar}{bar}| {elapsed}<{remaining}"
    # A little over, since the shares of a turn may add up to more than 1 by rounding.
    with tqdm(total=turns + 1e-6, bar_format=meter, disable=mesh.world.rank > 0 or None) as bar:
        made = sample_latents(runner, requests, job.config, negative, bar.update, other)
        for request, latents in made:
            if not latents.isfinite().all():
                raise UserError(
                    f"Sampling {request.prompt!r} gave values that are not finite. Lower "
                    "sample.guidance, or set sample.source to an earlier checkpoint."
                )
            frames = job.encoders.codec().decode(latents)[0].cpu().numpy()
            with writing_to("sample.dir", job.folder):
                sample_folder.add_video(
                    job.folder / request.name, frames, fps, request.prompt, job.settings, job.origin
                )
            if bar.disable:
                logger.info("Wrote %s.", request.name)


def _describe(
    runner: Runner, source: trained.Source, config: SampleConfig, requests: list[Request]
) -> None:
    tokens = math.prod(runner.config.model.token_grid(requests[0].shape[1:]))
    logger.info(
        "Making %d video%s of %s tokens with the %s weights of %s, keeping %.0f%% of the keys.",
        len(requests),
        "s" * (len(requests) > 1),
        f"{tokens:,}",
        {"ema": "EMA", "model": "training"}[trained.weight_part(config, source)],
        source.path,
        100 * runner.attention.stages.mean_density(tokens),
    )

"""Bring a latent cache up to date with its dataset."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch

from dsv_train.data.cache.builder import Builder
from dsv_train.data.cache.encode_clips import encode_share
from dsv_train.data.cache.indexes import Description
from dsv_train.data.cache.latent_cache import LatentCache
from dsv_train.data.cache.refusals import ONLY_STILLS
from dsv_train.data.cache.run_split import without_copies, without_holding_out
from dsv_train.data.cache.standalone import ROW_OPTIONS, stored_settings
from dsv_train.data.cache.summary import log_summary
from dsv_train.data.data_config import DataConfig
from dsv_train.data.encoders.codec import Shape, latent_shape
from dsv_train.data.manifests.records import CACHE_MARKER
from dsv_train.errors import UserError, writing_to
from dsv_train.peers import Peers
from dsv_train.storage import once_visible

logger = logging.getLogger(__name__)

_PATIENCE = timedelta(days=21)  # Ranks wait for the one with the most clips to encode.
_AFTER_FAILED_WRITE = "What is encoded is kept. To only read a finished cache, unset data.path."


def prepare(
    config: DataConfig,
    *,
    patch: Shape,
    device: torch.device,
    check: Callable[[Shape], object] = lambda shape: None,
    saved: Description | None = None,
    validates: bool = True,
) -> LatentCache:
    """Encode whatever the cache lacks, and open it.

    `patch` is the model's patch size in latent cells, as (time, height, width). `check` may
    refuse a shape of latents before any is encoded. `saved` is the checkpoint's description of the
    data, for a run that continues one. A new run that never `validates` trains on the clips that
    the default `validation_fraction` would hold out. Under torch.distributed every rank must call
    this, and they share the work.
    """
    if config.cache is None:
        raise UserError("data.cache is not set. Set it to a folder for the encoded clips.")
    folder = Path(config.cache).expanduser()
    with (
        writing_to("data.cache", folder, _AFTER_FAILED_WRITE),
        _blaming_other_paths(folder),
        closing(Peers(patience=_PATIENCE)) as ranks,
        closing(Builder(config, folder, patch, ranks.size, saved)) as builder,
    ):
        recipe = ranks.first(builder.plan)
        ranks.each(lambda: _check_shared(folder, ranks.rank))
        if recipe is not None:
            for size in config.sizes:
                check(latent_shape(recipe.codec, size))
            share = ranks.scatter(builder.shares)
            outcomes = ranks.each(lambda: encode_share(share, device))
            ranks.first(lambda: builder.commit(outcomes, device))
        index, description = ranks.first(lambda: (builder.cache.index, builder.cache.description))

        def open_cache() -> None:
            if ranks.rank:
                builder.cache = _open_shared(folder, index, description, ranks.rank)

        ranks.each(open_cache)
    cache = builder.cache
    if cache.description["report"].get("leaked"):  # The first release split copies by their names.
        cache.use_split(without_copies(cache))
    clips = cache.num_train + cache.num_validation
    cache.use_split(cache.split_of(cache.split.train, cache.split.validation))
    if not cache.num_train:
        raise UserError(ONLY_STILLS)
    if _holds_none_out(cache, saved, validates):
        cache.use_split(without_holding_out(cache))
    if ranks.rank == 0:
        log_summary(cache)
        if stills := clips - cache.num_train - cache.num_validation:
            logger.warning("Left out %d still images, which image-to-video cannot use.", stills)
    return cache


def _holds_none_out(cache: LatentCache, saved: Description | None, validates: bool) -> bool:
    """Whether to train on the clips held out by hash. A resumed run keeps its earlier choice."""
    if not (cache.split.validation & cache.column("by_hash")).any():
        return False
    fraction = cache.description["settings"]["validation_fraction"]
    is_asked = not validates and fraction == DataConfig.validation_fraction
    if saved is None:
        return is_asked
    if saved["fingerprint"] in (cache.fingerprint, without_holding_out(cache).fingerprint):
        return bool(saved["fingerprint"] != cache.fingerprint)
    # The dataset has changed. The run's record of its split restores any clips that it held out.
    return bool(is_asked and stored_settings(saved)[ROW_OPTIONS])


@contextmanager
def _blaming_other_paths(cache: Path) -> Iterator[None]:
    """A failure on another path, such as the dataset's, is no fault of the cache."""
    try:
        yield
    except OSError as error:
        path, cache = Path(str(error.filename or cache)).absolute(), cache.absolute()
        if path.is_relative_to(cache) or cache.is_relative_to(path):
            raise
        raise UserError(
            f"{path} cannot be used: {error.strerror}. Check that path and its file system."
        ) from error


def _check_shared(folder: Path, rank: int) -> None:
    if not once_visible(folder, (folder / CACHE_MARKER).exists):
        raise UserError(
            f"Rank {rank} cannot see data.cache={folder}. "
            "Put the cache on a file system that all nodes share."
        )


def _open_shared(folder: Path, index: str, description: Description, rank: int) -> LatentCache:
    """Open the index that rank 0 has open."""

    def attempt() -> LatentCache | None:
        with suppress(UserError):
            cache = LatentCache(folder, index)
            if all(cache.description[key] == description[key] for key in ("fingerprint", "inputs")):
                return cache
        return None

    if (cache := once_visible((folder / index).parent, attempt)) is None:
        raise UserError(
            f"Ranks 0 and {rank} see different caches at data.cache={folder}. "
            "Put it on a file system that all nodes share."
        )
    return cache

"""Rank 0's part in preparing a cache: find what is missing, divide the work, write the index."""

import json
import logging
import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dsv_train import storage
from dsv_train.data.builtin import builtin_folder, has_clips, write_clips
from dsv_train.data.cache import summary
from dsv_train.data.cache.cache_keys import Recipe
from dsv_train.data.cache.encode_clips import LATENTS, TEXT, Outcome, Share, free_encoders
from dsv_train.data.cache.index_rows import select
from dsv_train.data.cache.indexes import (
    INDEX,
    KEPT,
    DamagedCache,
    Description,
    is_latest,
    list_indexes,
    read_index,
)
from dsv_train.data.cache.inventory import Item, any_file_present, list_clips, survey
from dsv_train.data.cache.latent_cache import LatentCache, check_marker, create, write_index
from dsv_train.data.cache.probes import bad_ranges, most_common_rate
from dsv_train.data.cache.refusals import (
    ONLY_STILLS,
    check_ranges,
    check_usable,
    count_kinds,
    examples,
)
from dsv_train.data.cache.shards import Contents, digest, shard_stamp
from dsv_train.data.cache.standalone import (
    RATE,
    ROW_OPTIONS,
    WINDOWS,
    check_stands_alone,
    choose_index,
    settings,
    source_of,
    stored_settings,
    was_made_from,
)
from dsv_train.data.data_config import DEFAULT_WINDOWS, DataConfig
from dsv_train.data.encoders.codec import Shape, check_sizes
from dsv_train.data.manifests.layouts import NoClips
from dsv_train.data.manifests.records import CACHE_MARKER
from dsv_train.errors import UserError

logger = logging.getLogger(__name__)


class Builder:
    """Call `plan`. If it returns a recipe, encode `shares` and call `commit`. Finally `close`."""

    cache: LatentCache  # Set by `commit`, or by `plan` if there is nothing to do.

    def __init__(
        self, config: DataConfig, folder: Path, patch: Shape, ranks: int, saved: Description | None
    ) -> None:
        self._config, self._folder, self._patch, self._ranks = config, folder, patch, ranks
        self._saved = saved
        self._lock: ExitStack | None = None
        self._stop_flag = storage.partial_path(folder)
        self._latents, self._texts = Contents(), Contents()
        self._left_out: dict[str, str] = {}
        self.shares: list[Share] = []

    def plan(self) -> Recipe | None:
        """Returns None if the cache can be used as it is. In that case nothing is written."""
        config, index = self._config, None
        if (self._folder / CACHE_MARKER).exists():
            check_marker(self._folder)
            index = choose_index(self._folder, config, self._saved)
        previous = index.description if index else {}
        if index and config.source is None and previous["source"]:
            self._use_alone(index.name, "data.path is not set")
            return None
        same_source, self._kept = was_made_from(previous, config), self._kept_settings(previous)
        items: list[Item] = []
        try:
            if config.source:
                items = list_clips(config, self._left_out, self._kept[ROW_OPTIONS])
        except NoClips:
            if not same_source:
                raise
        if index and same_source and not any_file_present(items):
            self._use_alone(index.name, f"The videos of {config.source} are gone")
            return None

        if config.first_frame and all(size.frames == 1 for size in config.sizes):
            raise UserError(f"Every clip size has one frame. {ONLY_STILLS}")
        parts = [dataset.config for dataset in config.mixture]
        cuts = tuple((part.sizes, part.max_windows or self._kept[WINDOWS]) for part in parts)
        recipe = replace(Recipe.of(config, previous), datasets=cuts)
        for part in parts:
            check_sizes(part, recipe.codec, self._patch)
        self._items = items or list_clips(self._builtin_dataset(previous))
        self._inputs = digest(
            survey(self._items, recipe),
            json.dumps([recipe.codec, recipe.text_encoder, self._left_out], sort_keys=True),
            [(part.config.max_windows, part.weight, part.repeats) for part in config.mixture],
            self._kept,
            recipe.decode_timeout,
            config.validation_fraction,
            config.max_skipped,
            self._patch[0],
            *recipe.extra_captions,
        )
        if self._open_if_up_to_date():
            return None
        self._take_lock()
        self._recipe = replace(recipe, rate=self._choose_rate())
        self._divide_work(self._unchanged_shards(previous))
        return self._recipe

    def commit(self, outcomes: list[Outcome], device: torch.device) -> None:
        config, folder, recipe = self._config, self._folder, self._recipe
        unreadable = {stamp: why for each in outcomes for stamp, why in each.unreadable.items()}
        items = [
            item._replace(fault=unreadable[item.stamp]) if item.stamp in unreadable else item
            for item in self._items
        ]
        written = [path for outcome in outcomes for path in outcome.shards]
        latents = self._latents.update(folder / LATENTS, written)
        texts = self._texts.update(folder / TEXT, written)
        selection = select(items, latents, texts, recipe, config, self._patch)
        skipped = [(item.record.label, reason) for item, reason in selection.skipped]
        left_out = [(item.record.label, reason) for item, reason in selection.left_out]
        left_out += self._left_out.items()
        summary.write_skipped(folder, skipped + left_out)
        check_usable(items, selection, config, folder / summary.SKIPPED)
        report = {
            **selection.counts,
            "skipped": count_kinds(reason for _, reason in skipped),
            "left_out": count_kinds(reason for _, reason in left_out),
            "examples": examples(selection.skipped),
            "datasets": [dataset.config.path for dataset in config.mixture],
        }
        description = {
            "codec": recipe.codec,
            "text_encoder": recipe.text_encoder,
            "fps": selection.fps,
            "source": source_of(config),
            "settings": settings(config) | self._kept | {RATE: recipe.rate},
            "weights": config.weights,
            "rate_is_measured": self._measures_rate(),
            "split": "hash" if any(row.by_hash for row in selection.rows) else "given",
            "inputs": None if unreadable else self._inputs,
            "report": report,
        }
        if recipe.first_frame is not None:
            description["first_frame"] = recipe.first_frame
        if "" in recipe.extra_captions:
            description["empty_text"] = texts.entries[recipe.text_key("")]
        self.cache = LatentCache(folder, write_index(folder, selection.rows, description))
        summary.write_unused(self.cache, latents.sizes | texts.sizes)
        logger.info("Decoding a few clips for the contact sheet.")
        try:
            with torch.random.fork_rng(devices=[]):
                logger.info("Contact sheet: %s", summary.write_contact_sheet(self.cache, device))
        except UserError as error:  # The VAE is absent or does not fit; training needs none.
            (folder / summary.CONTACT_SHEET).unlink(missing_ok=True)
            logger.warning("No contact sheet was drawn. %s", error)
        free_encoders()

    def close(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                self._stop_flag.unlink()
            self._lock.close()

    def _kept_settings(self, previous: Description) -> dict[str, Any]:
        """Runs and caches from before there were windows keep one clip for each video.

        Such a run also goes on ignoring time ranges and repeats, which would change its clips.
        """
        if self._saved is not None:
            return {key: stored_settings(self._saved)[key] for key in (WINDOWS, ROW_OPTIONS)}
        windows = stored_settings(previous)[WINDOWS] if previous else DEFAULT_WINDOWS
        return {WINDOWS: windows, ROW_OPTIONS: True}

    def _use_alone(self, index: str, why: str) -> None:
        if self._saved is None:
            read_index(self._folder, INDEX, columns=False)  # Without it, the latest is unknown.
        self.cache = LatentCache(self._folder, index)
        check_stands_alone(self.cache, self._config, self._patch, why)
        level = logging.WARNING if self._config.source else logging.INFO
        logger.log(level, "%s, so the cache is used as it is.", why)

    def _open_if_up_to_date(self) -> bool:
        for index in list_indexes(self._folder):
            description = index.description
            if description["inputs"] != self._inputs or not self._has_right_rate(description):
                continue
            # An index that is not settled has its shards verified and its reports rewritten.
            is_settled = self._unchanged_shards(description) == description["verified"].keys() and (
                self._saved is not None or is_latest(self._folder, index)
            )
            if is_settled or not os.access(self._folder, os.W_OK):
                with suppress(DamagedCache):
                    self.cache = LatentCache(self._folder, index.name)
                    self.cache.check_shards()
                    return True
        return False

    def _unchanged_shards(self, description: Description) -> set[str]:
        """The shards that have not been modified since their tensors were last verified."""
        unchanged = set()
        for shard, stamp in description.get("verified", {}).items():
            with suppress(OSError):
                if shard_stamp(self._folder / shard) == stamp:
                    unchanged.add(shard)
        return unchanged

    def _measures_rate(self) -> bool:
        config = self._config
        return bool(config.source) and not (config.fps or config.default_fps or self._saved)

    def _choose_rate(self) -> float | None:
        """A resumed run keeps its rate. None means `data.fps`, or else each clip's own rate."""
        config = self._config
        if self._measures_rate():
            records = (item.record for item in self._items if item.stamp)
            return most_common_rate(records, config.decode_timeout)
        if config.fps or not config.source:
            return None
        return self._saved["settings"].get(RATE) if self._saved else float(config.default_fps or 0)

    def _has_right_rate(self, description: Description) -> bool:
        if self._measures_rate():
            return bool(description["rate_is_measured"])
        return bool(description["settings"][RATE] == self._choose_rate())

    def _builtin_dataset(self, previous: Description) -> DataConfig:
        config = self._config
        clips = builtin_folder(self._folder, config.sizes, config.fps)
        if not has_clips(clips):
            is_started = any((self._folder / LATENTS).glob("*.safetensors"))
            if is_started and not clips.parent.exists() and not previous:
                LatentCache(self._folder)  # Raises: the unfinished cache is of the user's clips.
            self._take_lock()
            if not has_clips(clips):
                logger.info("Drawing the built-in clips. Set data.path to train on your own.")
                write_clips(clips, config.sizes, config.fps)
        return replace(
            config, path=str(clips), path_column=None, caption_column=None, video_dir=None
        )

    def _take_lock(self) -> None:
        if self._lock is not None:
            return
        create(self._folder)
        self._lock, path = ExitStack(), self._folder / storage.LOCK
        # Without locks, jobs may repeat each other's work. They cannot damage the cache, because
        # shards have unique names and every file is replaced atomically.
        try:
            is_alone = self._lock.enter_context(storage.locked(path, seconds=0))
        except storage.Locked:
            logger.warning("Another run is preparing %s. Waiting for it.", self._folder)
            is_alone = self._lock.enter_context(storage.locked(path))
        for part in ".", LATENTS, TEXT, KEPT:
            # Made before any other rank looks for them, since NFS remembers a failed lookup.
            (self._folder / part).mkdir(exist_ok=True)
            if is_alone:
                storage.clear_partials(self._folder / part)

    def _divide_work(self, unchanged: set[str]) -> None:
        recipe = self._recipe
        latents = self._latents.update(self._folder / LATENTS)
        texts = self._texts.update(self._folder / TEXT)

        def is_ready(stored: Contents, key: str) -> bool:
            return key in stored.entries and stored.entries[key].shard in unchanged

        def is_done(item: Item) -> bool:
            if recipe.skip_key(item.stamp) in latents.notes:
                return True
            footage = recipe.footage(latents, item.stamp)
            return footage is not None and all(
                is_ready(latents, footage.window_key(window))
                or recipe.skip_key(item.stamp, window) in latents.notes
                for window in recipe.parts[item.dataset].windows(footage)
            )

        present = [item for item in self._items if item.stamp]
        jobs = list({item.stamp: item for item in present if not is_done(item)}.values())
        # The ranges of one video come in order, so that it is hashed and indexed once.
        jobs.sort(key=lambda item: (item.record.name, item.record.start or 0))
        if outside := bad_ranges(jobs, recipe):
            summary.write_skipped(self._folder, ((item.record.label, why) for item, why in outside))
            check_ranges(outside, self._folder / summary.SKIPPED)
        listed = dict.fromkeys(item.record.caption for item in present)
        wanted = listed | dict.fromkeys(recipe.extra_captions)
        captions = [caption for caption in wanted if not is_ready(texts, recipe.text_key(caption))]
        own = sum(caption in listed for caption in captions)
        extra = " The empty caption is encoded too, for caption dropout." * (own < len(captions))
        logger.info(
            f"Encoding or verifying {len(jobs):,} of the dataset's {len(self._items):,} files or "
            f"time ranges, and {own:,} of its {len(listed):,} distinct captions.{extra}"
        )
        folder, ranks, stop = self._folder, self._ranks, self._stop_flag
        self.shares = [
            Share(folder, recipe, jobs[rank::ranks], captions[rank::ranks], stop, rank == 0)
            for rank in range(ranks)
        ]

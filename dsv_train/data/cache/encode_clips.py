"""One rank's share of the work: decode, encode and write shards."""

import gc
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from dsv_train.data.cache.cache_keys import Footage, Recipe, load_codec, load_text_encoder
from dsv_train.data.cache.inventory import Item
from dsv_train.data.cache.latent_cache import IMAGE_PARTS
from dsv_train.data.cache.shards import NO_CHECKSUM, Contents, ShardWriter, verified_checksum
from dsv_train.data.data_config import Size
from dsv_train.data.decode.clips import Clip
from dsv_train.data.decode.media_file import content_digest, describe
from dsv_train.data.decode.playback import BadClip
from dsv_train.data.decode.pool import DecoderPool, default_workers
from dsv_train.data.encoders.codec import latent_shape
from dsv_train.data.encoders.first_frame import FirstFrameEncoder
from dsv_train.errors import UserError

LATENTS, TEXT = "latents", "text"
_TEXT_BATCH = 16


class Share(NamedTuple):
    """The clips and captions that one rank checks, and encodes unless they are stored intact."""

    folder: Path
    recipe: Recipe
    items: list[Item]
    captions: list[str]
    stop_flag: Path  # A rank that fails creates this, so that the others stop early.
    shows_progress: bool


class Outcome(NamedTuple):
    unreadable: dict[str, str]  # Why files could not be read, by stamp. The next run tries again.
    shards: list[Path]


class _Job(NamedTuple):
    item: Item
    window: int = 0
    footage: Footage | None = None  # It is known once the first window has been fetched.


class _Fetched(NamedTuple):
    footage: Footage
    notes: dict[str, Any]
    checksums: dict[str, int] | None  # None if the clip has to be encoded.
    clip: Clip | None = None


def encode_share(share: Share, device: torch.device) -> Outcome:
    try:
        # Loading a model draws random numbers, and a run must not depend on what was cached.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            with closing(ShardWriter(share.folder / TEXT)) as texts:
                _encode_captions(share, texts, device)
            free_encoders()
            with closing(ShardWriter(share.folder / LATENTS)) as latents:
                unreadable = _encode_clips(share, latents, device)
        return Outcome(unreadable, texts.written + latents.written)
    except Exception:
        with suppress(OSError):
            share.stop_flag.touch()
        raise
    finally:
        free_encoders()


def free_encoders() -> None:
    """Release the memory of unused encoders, even if they hold reference cycles."""
    gc.collect()
    torch.cuda.empty_cache()


def _check_stored(folder: Path, stored: Contents, key: str) -> dict[str, int] | None:
    """Give the checksums that the tensors of `key` lack, or None unless all are intact."""
    if key not in stored.entries:
        return None
    missing = {}
    for name in key, *(f"{key}.{kind}" for kind in IMAGE_PARTS):
        if (entry := stored.entries.get(name)) is not None:
            if (checksum := verified_checksum(folder, entry)) is None:
                return None
            if entry.checksum == NO_CHECKSUM:
                missing[name] = checksum
    return missing


def _encode_captions(share: Share, writer: ShardWriter, device: torch.device) -> None:
    if not share.captions:
        return
    folder, recipe = share.folder, share.recipe
    stored, captions = Contents().update(folder / TEXT), []
    for caption in share.captions:
        if (checksums := _check_stored(folder, stored, recipe.text_key(caption))) is None:
            captions.append(caption)
        else:
            writer.add({}, {}, checksums)
    if not captions:
        return
    encoder = load_text_encoder(recipe.text_encoder, device)
    captions.sort(key=len)  # Similar lengths need less padding.
    with _bar("caption", len(captions), share.shows_progress) as bar:
        for start in range(0, len(captions), _TEXT_BATCH):
            if share.stop_flag.exists():
                return
            batch = captions[start : start + _TEXT_BATCH]
            for caption, tokens in zip(batch, encoder.encode(batch), strict=True):
                values = _to_storage(tokens, "data.text_encoder", repr(caption[:60]))
                writer.add({recipe.text_key(caption): values}, {})
            bar.update(len(batch))


def _encode_clips(share: Share, writer: ShardWriter, device: torch.device) -> dict[str, str]:
    if not share.items:
        return {}
    recipe, stored = share.recipe, Contents().update(share.folder / LATENTS)
    encoded, unreadable = set(), {}
    encode = None  # Files that were only copied or touched need no encoder.
    hashed = lru_cache(64)(content_digest)  # Many rows may name one long video.
    workers, jobs = default_workers(), deque(map(_Job, share.items))
    pending: deque[tuple[_Job, Future[_Fetched]]] = deque()
    with (
        closing(DecoderPool(workers, recipe.decode_timeout)) as pool,
        _bar("clip", len(jobs), share.shows_progress) as bar,
    ):
        while (jobs or pending) and not share.stop_flag.exists():
            # Only a few jobs run ahead, so that decoded clips cannot pile up in memory.
            while jobs and len(pending) <= 2 * workers:
                job = jobs.popleft()
                pending.append((job, pool.threads.submit(_fetch, job, share, stored, pool, hashed)))
            (item, window, _), future = pending.popleft()
            try:
                footage, notes, checksums, clip = future.result()
            except BadClip as error:
                writer.add({}, {recipe.skip_key(item.stamp, window): error.reason})
            except OSError as error:
                unreadable[item.stamp] = describe(error)
            else:
                key = footage.window_key(window)
                if clip is None or checksums is not None or key in encoded:
                    writer.add({}, notes, checksums)
                else:
                    encode = encode or _clip_encoder(recipe, device)
                    writer.add(encode(clip, key, item.record.name), notes)
                    encoded.add(key)
                later = [] if window else recipe.parts[item.dataset].windows(footage)[1:]
                later = [n for n in later if recipe.skip_key(item.stamp, n) not in stored.notes]
                jobs.extendleft(_Job(item, n, footage) for n in reversed(later))
                bar.total = (bar.total or 0) + len(later)
            bar.update()
    return unreadable


def _fetch(
    job: _Job, share: Share, stored: Contents, pool: DecoderPool, hashed: Callable[..., str]
) -> _Fetched:
    """Find a job's latent by a lookup, else by hashing its file, and else decode the clip."""
    item, window, footage = job
    folder, record, recipe = share.folder, item.record, share.recipe.parts[item.dataset]
    fps = recipe.fps or recipe.rate
    if footage := footage or recipe.footage(stored, item.stamp):
        if (checksums := _check_stored(folder, stored, footage.window_key(window))) is not None:
            return _Fetched(footage, {}, checksums)
        if window:
            clip = pool.read(record, [Size(*footage.size)], fps, window)
            return _Fetched(footage, {}, None, clip)
    content = hashed(record.path, record.span)
    content_key = recipe.content_key(content, record)
    notes = {recipe.stamp_key(item.stamp): content_key}
    if content_key in stored.notes:
        footage = Footage(*stored.notes[content_key])
        if (checksums := _check_stored(folder, stored, footage.key)) is not None:
            return _Fetched(footage, notes, checksums)
    clip = pool.read(record, recipe.sizes, fps)
    key, size = recipe.latent_key(content, record, clip), list(clip.frames.shape[:3])
    remarks = clip.remarks + ["resampled"] * recipe.is_resampled(clip)
    footage = Footage(key, content[:32], size, clip.fps, clip.length, remarks)
    checksums = _check_stored(folder, stored, key)
    return _Fetched(footage, {**notes, content_key: footage}, checksums, clip)


def _clip_encoder(
    recipe: Recipe, device: torch.device
) -> Callable[[Clip, str, str], dict[str, np.ndarray]]:
    """Returns a function from a clip, its key and its name to the tensors to store."""
    codec, spec = load_codec(recipe.codec, device), recipe.first_frame
    first_frame = None if spec is None else FirstFrameEncoder(spec, codec, device)

    def encode(clip: Clip, key: str, name: str) -> dict[str, np.ndarray]:
        latent = codec.encode(torch.from_numpy(clip.frames)[None])[0]
        _check_shape(latent, recipe, Size(*clip.frames.shape[:3]))
        tensors = {key: _to_storage(latent, "data.vae", name)}
        if first_frame is not None:
            for kind, values in first_frame.encode(clip.frames[0], len(clip.frames)).items():
                encoder = "data.vae" if kind == "first_frame" else "data.image_encoder"
                tensors[f"{key}.{kind}"] = _to_storage(values, encoder, name)
        return tensors

    return encode


def _check_shape(latent: Tensor, recipe: Recipe, size: Size) -> None:
    expected = (recipe.codec["channels"], *latent_shape(recipe.codec, size))
    if tuple(latent.shape) != expected:
        raise UserError(
            f"data.vae turned a {size} clip into latents of shape {tuple(latent.shape)}, while its "
            f"config implies {expected}. Check the compression ratios in its config.json."
        )


def _to_storage(values: Tensor, key: str, source: str) -> np.ndarray:
    stored = values.to("cpu", torch.float16).contiguous()
    if not stored.isfinite().all():
        raise UserError(
            f"{key} gave values for {source} that are NaN or overflow float16. "
            "Check that its weights and its config belong together."
        )
    return stored.numpy()


def _bar(unit: str, total: int, show: bool) -> tqdm:
    return tqdm(desc=f"Encoding {unit}s", total=total, unit=unit, disable=not show, mininterval=0.5)

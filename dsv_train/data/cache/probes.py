"""What is checked in the videos before any is encoded: their frame rate and the time ranges."""

import heapq
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing

from tqdm import tqdm

from dsv_train.data.cache.cache_keys import Recipe
from dsv_train.data.cache.index_rows import Unused
from dsv_train.data.cache.inventory import Item
from dsv_train.data.cache.shards import digest
from dsv_train.data.decode.clips import is_outside
from dsv_train.data.decode.media_file import IMAGE_SUFFIXES
from dsv_train.data.decode.playback import BAD_RANGE, BadClip
from dsv_train.data.decode.pool import DecoderPool, default_workers
from dsv_train.data.manifests.records import Record

_SAMPLE_CLIPS = 128


def most_common_rate(records: Iterable[Record], timeout: float) -> float | None:
    """Estimate it from a fixed sample of the clips. Returns None if none has a frame rate."""

    def order(record: Record) -> tuple[bool, str]:
        return record.name.lower().endswith(IMAGE_SUFFIXES), digest(record.name)

    sample = heapq.nsmallest(_SAMPLE_CLIPS, records, key=order)
    workers = min(4, default_workers(), -(-len(sample) // 32)) or 1
    with closing(DecoderPool(workers, timeout)) as pool:
        rates = [rate for rate in pool.threads.map(pool.frame_rate, sample) if rate]
    if not rates:
        return None
    counts = Counter(map(round, rates))  # 29.97 and 30 count as one rate.
    # A tie goes to the lower rate, since dropping frames looks better than repeating them.
    commonest = min(counts, key=lambda rate: (-counts[rate], rate))
    return statistics.median_low(rate for rate in rates if round(rate) == commonest)


def bad_ranges(items: list[Item], recipe: Recipe) -> list[Unused]:
    """Find the time ranges that lie outside their videos.

    A file's header picks out the suspects, and the decoder confirms them, since headers can be
    wrong. A range that only fits an overstated length is found during encoding.
    """
    by_file = defaultdict(list)
    for item in items:
        if item.record.has_range:
            by_file[item.record.file, item.record.span].append(item)

    def check(rows: list[Item]) -> list[Unused]:
        seconds, faults = pool.stated_seconds(rows[0].record), []
        for item in rows:
            if seconds is not None and is_outside(item.record.start, item.record.end, seconds):
                try:
                    pool.read(item.record, recipe.parts[item.dataset].sizes, recipe.fps)
                except BadClip as error:
                    faults.append(Unused(item, error.reason))
        return [fault for fault in faults if fault.reason.startswith(BAD_RANGE)]

    workers = min(default_workers(), 1 + len(by_file) // 32)
    with closing(DecoderPool(workers, recipe.decode_timeout)) as pool:
        checked = pool.threads.map(check, by_file.values())
        bar = tqdm(checked, "Checking time ranges", len(by_file), delay=2, leave=False)
        return [fault for faults in bar for fault in faults]

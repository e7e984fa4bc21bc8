import numpy as np
import pytest

from dsv_train.data.h264 import write_video


@pytest.mark.parametrize("size", [80, 160])
def test_the_same_frames_give_the_same_file(size, tmp_path):
    """With AVX-512, x264's output can depend on what the heap held before."""
    rng = np.random.default_rng(0)
    # Patches that flicker under a still grain show it in most calls.
    patches = rng.integers(0, 200, (9, size // 8, size // 8, 3)).repeat(8, 1).repeat(8, 2)
    frames = patches + rng.integers(0, 40, (1, size, size, 3))
    files = set()
    for _ in range(12):
        litter = [rng.bytes(length) for length in rng.integers(100, 100_000, 100)]
        del litter
        write_video(tmp_path / "a.mp4", frames.astype(np.uint8), 16)
        files.add((tmp_path / "a.mp4").read_bytes())
    assert len(files) == 1

import json
import os
import struct
import tracemalloc
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from dsv_train.data import read_video
from dsv_train.data.data_config import Size
from dsv_train.data.decode import video
from dsv_train.data.decode.clips import fit, rank_sizes, read_clip
from tests.data.media import (
    QUADRANTS,
    corners,
    count_decoded_frames,
    counter,
    numbers,
    quadrants,
    write_video,
)

COLOUR_LEVELS = 4  # The wrong one of BT.601 and BT.709 is off by over 10.


def assert_colours(frame, expected=QUADRANTS):
    assert np.abs(corners(frame) - expected).max() <= COLOUR_LEVELS


@pytest.mark.parametrize(
    "name, codec, pix_fmt, options",
    [
        ("a.mp4", "libx264", "yuv420p", {"crf": "8", "bf": "2"}),
        ("UPPER.MOV", "libx264", "yuv444p", None),
        ("café, größe 视频 (1) %d.mkv", "libx264", "yuv420p10le", None),
        ("a.ts", "libx264", "yuv420p", None),
        ("a.webm", "libvpx-vp9", "yuv420p", {"lossless": "1"}),
        ("av1.mp4", "libsvtav1", "yuv420p", {"preset": "12", "crf": "5"}),
        ("xvid.avi", "mpeg4", "yuv420p", {"bf": "2", "qmax": "2"}),
        ("h264.avi", "libx264", "yuv420p", {"crf": "8", "bf": "2"}),
    ],
)
def test_every_frame_comes_once_and_in_order(tmp_path, name, codec, pix_fmt, options):
    written = tmp_path / f"written.{name.rpartition('.')[2].lower()}"
    write_video(written, counter(30, 64, 64), fps=30, codec=codec, pix_fmt=pix_fmt, options=options)
    path = written.rename(tmp_path / name)
    clip = read_video(path)
    assert clip.frames.dtype == np.uint8
    assert numbers(clip.frames) == list(range(30))
    assert clip.fps == pytest.approx(30, rel=0.002)
    assert numbers(read_clip(path, None, [Size(30, 8, 8)], None).frames) == list(range(30))
    assert numbers(read_video(path, fps=10).frames) == list(range(0, 30, 3))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_title_in_a_legacy_code_page_does_not_matter(tmp_path, name):
    def entitle(stream):
        stream.metadata["title"] = "cafe title"

    path = write_video(tmp_path / name, counter(3, 64, 64), setup=entitle)
    assert b"cafe title" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafe title", "café title".encode("cp1252")))
    assert numbers(read_video(path).frames) == [0, 1, 2]


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation_is_applied(tmp_path, degrees):
    def rotate(stream):
        stream.set_display_rotation(degrees)  # Anticlockwise, as np.rot90.

    frame = read_video(write_video(tmp_path / "a.mp4", [quadrants()] * 2, setup=rotate)).frames[0]
    expected = np.rot90(quadrants(), degrees // 90)
    assert frame.shape == expected.shape
    assert_colours(frame, corners(expected))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(quadrants()).save(tmp_path / "a.jpg", exif=exif, quality=98, subsampling=0)
    with Image.open(tmp_path / "a.jpg") as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    (frame,) = read_video(tmp_path / "a.jpg").frames
    assert frame.shape == expected.shape
    assert_colours(frame, corners(expected))


@pytest.mark.parametrize("degrees, shape", [(0, (32, 64)), (90, (64, 32))])
def test_pixel_aspect_stretches_the_stored_width(tmp_path, degrees, shape):
    def setup(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(degrees)

    path = write_video(tmp_path / "a.mp4", [quadrants(32, 48)] * 2, setup=setup)
    assert read_video(path).frames.shape[1:3] == shape


@pytest.mark.parametrize(
    "matrix, tag, full, size",
    [
        ("ITU601", "smpte170m", False, (32, 48)),
        ("ITU601", "smpte170m", True, (32, 48)),
        ("ITU709", "bt709", False, (32, 48)),
        ("ITU709", "bt709", True, (32, 48)),
        ("ITU601", "smpte170m", False, (720, 1280)),
        ("ITU601", "unknown", False, (32, 48)),
        ("ITU709", "unknown", False, (720, 1280)),
    ],
)
def test_colour_matrix_and_range(tmp_path, matrix, tag, full, size):
    options = {"crf": "8", "colorspace": tag, "color_range": "pc" if full else "tv"}
    convert = {"dst_colorspace": matrix, "dst_color_range": "JPEG" if full else "MPEG"}
    path = write_video(tmp_path / "a.mp4", [quadrants(*size)], options=options, convert=convert)
    assert_colours(read_video(path).frames[0])


@pytest.mark.parametrize("suffix, mode", [("png", "RGBA"), ("png", "P"), ("bmp", "RGB")])
def test_an_image_is_a_clip_of_one_frame(tmp_path, suffix, mode):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(quadrants(33, 47)).convert(mode, palette=Image.Palette.ADAPTIVE).save(path)
    assert np.array_equal(read_video(path, fps=60).frames, quadrants(33, 47)[None])
    assert read_clip(path, None, [Size(16, 8, 8)], 60).frames.shape == (1, 8, 8, 3)


def test_animated_gif(tmp_path):
    first, *rest = map(Image.fromarray, counter(5))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=200)
    clip = read_video(tmp_path / "a.gif")
    assert (numbers(clip.frames), clip.fps) == ([0, 1, 2, 3, 4], pytest.approx(5))


def test_variable_frame_rate_keeps_real_time(tmp_path):
    stamps = [*range(10), 12, 15, 16]
    path = write_video(tmp_path / "a.mkv", counter(13), stamps=stamps)
    clip = read_video(path)
    assert (len(clip.frames), clip.fps) == (13, pytest.approx(13 / 1.7))
    on_screen = [*range(9), 9, 9, 9, 10, 10, 10, 11, 12]
    assert numbers(read_clip(path, None, [Size(17, 8, 8)], None).frames) == on_screen
    assert numbers(read_video(path, fps=5).frames) == on_screen[::2]
    assert numbers(read_video(path, fps=20, max_frames=5).frames) == [0, 0, 1, 1, 2]


def test_an_edit_list_hides_frames(tmp_path):
    path = write_video(tmp_path / "a.mp4", counter(12), stamps=range(-5, 7))
    assert numbers(read_video(path).frames) == list(range(5, 12))


def test_a_wrong_frame_count_in_the_header_is_ignored(tmp_path):
    path = write_video(tmp_path / "a.avi", counter(6), codec="mpeg4", options={"qmax": "2"})
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"strh") + 40, 100)
    path.write_bytes(data)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 100
    assert numbers(read_video(path).frames) == list(range(6))
    with pytest.raises(ValueError, match="too short: 6 frames at 10 fps, 8 needed"):
        read_clip(path, None, [Size(8, 8, 8)], None)


def write_with_cover(path, with_video):
    with av.open(str(path), "w", format="mp4") as container:
        cover = container.add_stream("mjpeg", 1)
        codec = cover.codec_context
        codec.width, codec.height, codec.pix_fmt = 16, 16, "yuvj420p"
        cover.disposition = av.stream.Disposition.attached_pic
        if with_video:
            stream = container.add_stream("libx264", 10, {"crf": "8"})
            stream.codec_context.width = stream.codec_context.height = 32
            frames = map(av.VideoFrame.from_ndarray, counter(3))
        else:
            stream = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 1024), "f4"), "fltp", "mono")
            silence.sample_rate = 8000
            frames = [silence]
        container.mux(cover.encode(av.VideoFrame.from_ndarray(quadrants(16, 16))))
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path


def test_cover_art_is_not_video(tmp_path):
    assert numbers(read_video(write_with_cover(tmp_path / "a.mp4", True)).frames) == [0, 1, 2]
    with pytest.raises(ValueError, match=r"song\.mp4: no video"):
        read_video(write_with_cover(tmp_path / "song.mp4", False))


def cut_in_half(path, **keys):
    noise = np.random.default_rng(0).integers(0, 255, (9, 32, 32, 3), np.uint8)
    data = write_video(path, noise, **keys).read_bytes()
    path.write_bytes(data[: len(data) // 2])


def write_huge_png(path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 15_000, 15_000, 1, 0, 0, 0, 0))
    pixels = chunk(b"IDAT" + zlib.compress(bytes(15_000 * 1876), 1))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND"))


def write_playlist(path):
    write_video(path.with_name("other.mp4"), counter(3))
    path.write_text("ffconcat version 1.0\nfile other.mp4\n")


@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda path: None, "missing"),
        (lambda path: path.touch(), "broken: the file is empty"),
        (lambda path: path.write_text("<html>404</html>"), "broken"),
        (cut_in_half, "broken"),
        (lambda path: cut_in_half(path, mux_options={"movflags": "faststart"}), "broken"),
        (lambda path: path.mkdir(), "unreadable: not a regular file"),
        (os.mkfifo, "unreadable: not a regular file"),
        (write_huge_png, "too large"),
        (write_playlist, "broken"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, monkeypatch, make, reason):
    monkeypatch.chdir(tmp_path)
    make(tmp_path / "bad.mp4")
    with pytest.raises(ValueError, match=rf"bad\.mp4: {reason}"):
        read_video(tmp_path / "bad.mp4")


def test_a_long_video_is_not_decoded_whole(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", counter(1, 128, 128) * 400)
    seen = count_decoded_frames(monkeypatch)
    tracemalloc.start()
    clip = read_clip(path, None, [Size(4, 16, 16)], None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert clip.length == 400
    assert len(seen) < 16
    assert peak < 40 * 128 * 128 * 3

    monkeypatch.setattr(video, "MAX_VIDEO_BYTES", 2**20)
    with pytest.raises(ValueError, match=r"too long.*max_frames"):
        read_video(path)


def test_fitting_keeps_the_centre_without_stretching():
    frame = np.zeros((32, 96, 3), np.uint8)
    frame[:, 32:64] = quadrants(32, 32)
    assert_colours(fit(frame, Size(1, 16, 16)))
    assert_colours(fit(frame, Size(1, 64, 64)))


@pytest.mark.parametrize(
    "height, width, best",
    [(1080, 1920, "33x720x1280"), (540, 960, "33x480x832"), (1920, 1080, "17x832x480")],
)
def test_the_bucket_follows_shape_then_length_then_resolution(height, width, best):
    sizes = [(1, 1280, 720), (17, 832, 480), (17, 720, 1280), (33, 480, 832), (33, 720, 1280)]
    assert str(rank_sizes([Size(*size) for size in sizes], height, width)[0]) == best


def test_a_short_video_falls_to_a_bucket_of_another_shape(tmp_path):
    path = write_video(tmp_path / "a.mp4", counter(5))
    clip = read_clip(path, None, [Size(8, 16, 16), Size(4, 8, 16), Size(1, 16, 16)], None)
    assert (clip.frames.shape, numbers(clip.frames)) == ((4, 8, 16, 3), [0, 1, 2, 3])


def test_awkward_files_give_what_is_expected(real_data):
    folder = real_data / "awkward"
    for name, expected in json.loads((folder / "expected.json").read_bytes()).items():
        if not expected["ok"]:
            with pytest.raises(ValueError, match=name):
                read_video(folder / name)
            continue
        clip = read_video(folder / name)
        count, height, width, _ = clip.frames.shape
        assert [count, height, width] == [expected[k] for k in ("frames", "height", "width")], name
        assert abs(count / clip.fps - expected["seconds"]) <= 1 / clip.fps, name
        if name == "alpha.png":  # Its listed colours ignore transparency.
            continue
        halves = np.array_split(clip.frames[0], 2)
        means = [part.mean((0, 1)) for half in halves for part in np.array_split(half, 2, axis=1)]
        assert np.abs(np.array(means) - expected["corner_rgb"]).max() <= COLOUR_LEVELS, name

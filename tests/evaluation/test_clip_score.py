"""On transformers' own CLIP classes, tiny and random."""

import json
import shutil
import string

import numpy as np
import pytest
import torch

from dsv_train.configs.command_configs import EvaluateConfig
from dsv_train.data import DataConfig, read_dataset, read_video
from dsv_train.data.h264 import write_video
from dsv_train.errors import UserError
from dsv_train.evaluation.clip_score import ClipScore
from dsv_train.evaluation.scores import score
from dsv_train.sampling.sample_folder import list_videos

CPU = torch.device("cpu")
WORDS = [f"{letter}</w>" for letter in string.ascii_lowercase]
START, END, POSITIONS = len(WORDS), len(WORDS) + 1, 6
FRAMES = np.random.RandomState(0).randint(256, size=(7, 1, 1, 3)).repeat(16, 1).repeat(16, 2)


def as_pixels(frames):
    return (torch.from_numpy(frames).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Its folder, and the model itself."""
    from transformers import CLIPConfig, CLIPModel

    folder = tmp_path_factory.mktemp("clip")
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2}
    text = {"vocab_size": END + 1, "bos_token_id": START, "eos_token_id": END, "pad_token_id": END}
    config = CLIPConfig(
        text_config=tower | text | {"max_position_embeddings": POSITIONS},
        vision_config=tower | {"image_size": 16, "patch_size": 8},
        projection_dim=4,
    )
    torch.manual_seed(0)
    model = CLIPModel(config).eval().requires_grad_(False)
    # The frames' embeddings then sum to zero, so any caption meets cosines of both signs.
    mean = model.vision_model(as_pixels(FRAMES)).pooler_output.mean(0)
    weight = model.visual_projection.weight
    weight -= (weight @ mean).outer(mean) / mean.dot(mean)
    model.save_pretrained(folder)
    tokens = [*WORDS, "<|startoftext|>", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    processor = {"image_processor_type": "CLIPImageProcessor", "size": 16, "crop_size": 16}
    processor |= {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder, model


def cosines(model, frames, letters):
    """Without the processor, the tokenizer or the model's own joint pass."""
    ids = torch.tensor([[START, *map(string.ascii_lowercase.index, letters), END]])
    images = model.visual_projection(model.vision_model(as_pixels(frames)).pooler_output).numpy()
    text = model.text_projection(model.text_model(ids).last_hidden_state[0, -1]).numpy()
    return images @ text / np.linalg.norm(images, axis=1) / np.linalg.norm(text)


@pytest.mark.parametrize("caption, letters", [("A b", "ab"), ("q r s t u v w x y z", "qrst")])
def test_the_score_matches_a_reference_even_for_long_captions(caption, letters, clip):
    folder, model = clip
    wanted = cosines(model, FRAMES, letters)
    assert wanted.min() < 0 < wanted.max()
    ours = ClipScore(str(folder), CPU)(FRAMES.astype(np.uint8), caption)
    assert ours == pytest.approx(100 * wanted.clip(0).mean(), rel=1e-4)


def test_each_sample_is_held_to_its_own_caption_across_its_length(clip, tmp_path):
    folder, model = clip
    captions = {"0.mp4": "a b", "1.mp4": "q r", "2.mp4": ""}
    for shift, name in enumerate(captions):
        write_video(tmp_path / name, np.roll(FRAMES, shift, 0).astype(np.uint8), 8)
    list_videos(tmp_path, captions)
    config = EvaluateConfig(frames=4, i3d=None, clip_model=str(folder))
    scores = score(config, read_dataset(tmp_path), [], DataConfig(), CPU)

    first, second = (
        100 * cosines(model, read_video(tmp_path / name).frames[::2], letters).clip(0).mean()
        for name, letters in (("0.mp4", "ab"), ("1.mp4", "qr"))
    )
    assert scores["clip_score"]["value"] == pytest.approx((first + second) / 2, rel=1e-4)
    assert scores["clip_score"]["standard_error"] == pytest.approx(abs(first - second) / 2, 1e-3)
    assert scores["warnings"] == ["The CLIP score leaves out samples with no caption: 1."]


def test_a_folder_without_its_tokenizer_is_refused(clip, tmp_path):
    shutil.copytree(clip[0], tmp_path / "clip", ignore=shutil.ignore_patterns("vocab*", "merges*"))
    with pytest.raises(UserError, match=r"evaluate\.clip_model=.*(no tokenizer|cannot be loaded)"):
        ClipScore(str(tmp_path / "clip"), CPU)

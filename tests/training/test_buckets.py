"""Three buckets of videos and one of images in one sparse run."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from dsv_train.configs.load import load_config
from dsv_train.training.loop import train
from tests.data.media import write_video
from tests.ranks import run_on_ranks

SHAPES = {"square": (10, 64, 64), "wide": (6, 48, 96), "tall": (7, 96, 48)}
TOKENS = {640, 432, 504, 64}


def write_dataset(folder):
    random = np.random.default_rng(0)
    folder.mkdir()
    for copy in range(4):
        for name, shape in SHAPES.items():
            write_video(
                folder / f"{name}_{copy}.mp4", random.integers(256, size=(*shape, 3), dtype="uint8")
            )
        image = random.integers(256, size=(64, 64, 3), dtype="uint8")
        Image.fromarray(image).save(folder / f"still_{copy}.png")
    rows = [f"{path.name},a {path.stem} clip\n" for path in sorted(folder.iterdir())]
    (folder / "metadata.csv").write_text("file_name,text\n" + "".join(rows))


def run(folder, name, *overrides):
    settings = [
        f"run.dir={folder / name}",
        f"data.path={folder / 'videos'}",
        "data.buckets=[10x64x64,6x48x96,7x96x48,1x64x64]",
        *("model.blocks=2", "trainer.steps=10", "validation.every=10", "wandb.mode=disabled"),
        *("attention.warmup_steps=2", "attention.threshold=10", "attention.observe_every=2"),
    ]
    assert train(load_config([*settings, *overrides]), torch.device("cpu")) == 0
    return [json.loads(line) for line in (folder / name / "metrics.jsonl").open()]


@pytest.mark.slow
def test_mixed_buckets_train_sparse_on_two_by_two_ranks_as_on_one(tmp_path):
    write_dataset(tmp_path / "videos")
    rows = run_on_ranks(4, run, tmp_path, "four", "parallel.context=2")[0]
    alone = run(tmp_path, "one")
    for key in ("loss", "grad_norm", "sparsity", "predictor_loss"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in alone], rel=1e-3)
    assert rows[-1]["val_loss"] == pytest.approx(alone[-1]["val_loss"], rel=1e-3)

    sparsity = {
        round(row["tokens_per_second"] * row["step_seconds"] / 2): row["sparsity"]
        for row in rows[2:]
    }
    assert set(sparsity) == TOKENS
    assert sparsity.pop(64) == 0  # An image is a single tile.
    assert min(sparsity.values()) > 0.4

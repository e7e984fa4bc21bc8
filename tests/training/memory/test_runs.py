"""A whole LoRA run with everything offloaded: warm-up, guard, validation, resume and export."""

import pytest
import torch
from safetensors.torch import load_file

from dsv_train.commands import sample
from dsv_train.configs.load import load_config
from tests.data.media import write_dataset
from tests.exporting.exports import export
from tests.models.wan.pipelines import make_transformer, save_pipeline, train_wan
from tests.training.run.results import as_if_killed_after, assert_identical

KEYS = ["model.lora_rank=4", "trainer.fp8_base=true", "trainer.frozen_warmup=true"]
OFFLOADED = ["trainer.offload_weights=true", "trainer.offload_activations=true"]


@pytest.mark.slow
@pytest.mark.parametrize("expert", [False, True])
def test_a_run_with_offloading_equals_one_without_even_if_resumed(expert, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    parts = {"transformer_2": make_transformer(seed=1), "boundary_ratio": 0.875} if expert else {}
    pipeline = save_pipeline(tmp_path / "base", **parts)
    clips = write_dataset(tmp_path / "clips", 4, frames=9)
    # With fewer steps, the sampler would never reach the low-noise expert.
    keys = [*KEYS, *["model.expert=low_noise", "sample.steps=4"] * expert]
    plain = train_wan(pipeline, clips, tmp_path / "plain", *keys)
    offloaded = train_wan(pipeline, clips, tmp_path / "offloaded", *keys, *OFFLOADED)
    as_if_killed_after(2, offloaded, tmp_path / "resumed")
    resumed = train_wan(pipeline, clips, tmp_path / "resumed", *keys, *OFFLOADED)
    assert_identical(offloaded, plain)
    assert_identical(resumed, plain)

    made = []
    for run in plain, offloaded:
        sample.run(load_config([f"run.dir={run}", "sample.prompt=a cat"], "sample"))
        exported = export(run, run / "export")
        files = [*run.glob("validation/*/*.mp4"), *run.glob("samples/*.mp4")]
        made.append([path.read_bytes() for path in sorted(files)])
        made[-1].append(load_file(*exported.rglob("pytorch_lora_weights.safetensors")))
    assert len(set(made[0][:-1])) == 3 and made[0][:-1] == made[1][:-1]
    torch.testing.assert_close(made[0][-1], made[1][-1], rtol=0, atol=0)

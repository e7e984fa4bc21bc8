"""Whole runs from videos, with their samples and exports, against diffusers' pipeline."""

import shutil
from functools import cache, partial

import diffusers
import pytest
import torch

from dsv_train import UserError, sparsify_pipeline, unsparsify
from dsv_train.configs.load import load_config
from dsv_train.data import LatentCache, read_dataset
from dsv_train.data.encoders.vae import Vae
from dsv_train.parallel.mesh import Mesh
from dsv_train.sampling.sampler import drop_captions
from dsv_train.simulation.layout_search import forecast
from dsv_train.simulation.profile import Profile
from dsv_train.simulation.scenario import Scenario, find_clips
from dsv_train.training.checkpoint import open_checkpoint
from dsv_train.training.loop import train
from dsv_train.training.trainer import build_runner, build_trainer
from tests.exporting.exports import export
from tests.models.hunyuan15.pipelines import GLYPH_DIM, WORD_DIM
from tests.models.hunyuan15.test_model import JointData
from tests.models.sampled import PROMPT, assert_same_latents, our_latents, their_latents
from tests.models.wan.conftest import LORA, clips  # noqa: F401
from tests.models.wan.pipelines import RUN, load_pipeline
from tests.simulation.test_simulation import no_hub  # noqa: F401
from tests.small_runs import load_checkpoint
from tests.training.run.results import as_if_killed_after, assert_identical, rows_of

SIZE = 5, 32, 48
SAMPLED = "sample.frames=5", "sample.height=32", "sample.width=48", "attention=dense"


@pytest.fixture(scope="module")
def train_in(pretrained, clips):  # noqa: F811
    def run(run_dir, *overrides):
        keys = ["model=hunyuan15", f"model.pretrained={pretrained}", f"data.path={clips}"]
        keys += [f"data.cache={pretrained}.cache", f"run.dir={run_dir}", *RUN, *overrides]
        assert train(load_config(keys), torch.device("cpu")) == 0
        return run_dir

    return run


@pytest.fixture(scope="module")
def runs(tmp_path_factory, train_in):
    return cache(lambda kind: train_in(tmp_path_factory.mktemp(kind), *LORA * (kind == "lora")))


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_run_and_its_export_sample_as_plain_diffusers_does(kind, runs, pretrained, tmp_path):
    rows = rows_of(runs(kind))
    assert [row["sparse_blocks"] for row in rows] == [0, 2, 2, 2]
    assert any(row.get("loss_gap") for row in rows)
    assert len(list(read_dataset(runs(kind) / "validation/step_00000004"))) == 1

    folder, pipeline = export(runs(kind), tmp_path / "x"), load_pipeline(pretrained)
    if kind == "lora":
        pipeline.transformer.load_lora_adapter(folder, use_safetensors=True)
    else:
        pipeline.transformer, faults = diffusers.HunyuanVideo15Transformer3DModel.from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(faults.values())
    expected = their_latents(pipeline, SIZE)
    for source in runs(kind), folder:
        assert_same_latents(our_latents(source, tmp_path, *SAMPLED), expected)


@pytest.mark.slow
def test_a_sparse_pipeline_gives_the_trainers_sparse_output(runs, pretrained, tmp_path):
    data = JointData(((5, 12, 15),))
    trainer = build_trainer(open_checkpoint(runs("lora")).config, Mesh(torch.device("cpu")), data)
    load_checkpoint(trainer, runs("lora"))
    batch, layout = data.batch([2, 3], data.shapes[0]), trainer.attention.prepare(data.shapes[0])
    time, text, mask = torch.tensor([0.3, 0.8]), batch.text, batch.text_mask
    velocity = trainer.model(layout.to_tokens(batch.latents), time, text, mask, layout)
    expected = layout.to_latents(velocity, trainer.config.model.patch)

    pipeline = load_pipeline(pretrained)
    sparsify_pipeline(pipeline, export(runs("lora"), tmp_path / "x"))
    predict = partial(
        pipeline.transformer,
        torch.nn.functional.pad(batch.latents, (0, 0, 0, 0, 0, 0, 0, 5)),
        1000 * time,
        text[:, :3, :WORD_DIM],
        mask[:, :3],
        encoder_hidden_states_2=text[:, 3:, :GLYPH_DIM],
        encoder_attention_mask_2=mask[:, 3:],
        image_embeds=torch.zeros(2, 5, 4),
    )
    torch.testing.assert_close(predict().sample, expected)
    unsparsify(pipeline.transformer)
    assert (predict().sample - expected).abs().max() > 1e-3


def test_latents_are_scaled_as_the_pipeline_scales_them(pretrained):
    pipeline = load_pipeline(pretrained)
    codec = Vae(Vae.spec(str(pretrained), False, {}), torch.device("cpu"))
    frames = codec.decode(their_latents(pipeline, SIZE))
    call = {"num_frames": 5, "height": 32, "width": 48, "num_inference_steps": 4}
    expected = pipeline(PROMPT, generator=torch.Generator().manual_seed(0), **call).frames
    assert abs(frames.numpy() - 255 * expected).max() < 0.51
    raw = pipeline.vae.encode(frames.permute(0, 4, 1, 2, 3) / 127.5 - 1).latent_dist.mode()
    torch.testing.assert_close(codec.encode(frames), raw * pipeline.vae.config.scaling_factor)


def test_a_dropped_caption_is_the_empty_prompt(runs):
    config = open_checkpoint(runs("lora")).config
    latents = LatentCache(config.data.cache)
    runner = build_runner(config, Mesh(torch.device("cpu")), latents)
    layout, tokens = runner.attention.prepare((1, 2, 2)), torch.randn(1, 4, 4)
    empty = latents.text_encoder().encode([""])[0][None].half().float()
    dropped = drop_captions(torch.randn(1, 2, 17), torch.ones(1, 2) > 0, torch.tensor([False]))
    found, expected = (
        runner.model(tokens, torch.ones(1), *text, layout)
        for text in (dropped, (empty, torch.ones(empty.shape[:2]) > 0))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_a_run_resumes_exactly(runs, train_in, tmp_path):
    as_if_killed_after(2, runs("lora"), tmp_path / "run")
    assert_identical(train_in(tmp_path / "run", *LORA), runs("lora"))


def test_the_glyph_encoder_is_part_of_the_cache_s_identity(runs, pretrained, tmp_path):
    moved = shutil.copytree(pretrained, tmp_path / "moved")
    spec = LatentCache(open_checkpoint(runs("lora")).config.data.cache).description["text_encoder"]
    find = type(LatentCache(f"{pretrained}.cache").text_encoder()).spec
    assert find(str(moved), 1000, spec)["id"] == spec["id"]
    with (moved / "text_encoder_2/config.json").open("a") as file:
        file.write(" ")
    assert find(str(moved), 1000, spec)["id"] != spec["id"]
    with pytest.raises(UserError, match="has no t5 model as its text_encoder_2"):
        find(str(moved / "text_encoder"), 1000, {})


@pytest.mark.parametrize(
    "recipe, tokens", [("hunyuan15_480p_lora", 49_290), ("hunyuan15_720p", 111_600)]
)
def test_recipes_fit_their_gpus(recipe, tokens, no_hub):  # noqa: F811
    config = load_config([f"recipe={recipe}"])
    scenario = Scenario(config, find_clips(config), config.plan.gpus)
    assert (scenario.clips.tokens, config.data.default_fps) == (tokens, 24)
    assert scenario.parameters == pytest.approx(8.3e9, rel=0.01)
    assert forecast(scenario, Profile.unobserved()).fits

import dataclasses
import re
from pathlib import Path
from typing import get_origin

import pytest

from dsv_train.configs.composition import Files
from dsv_train.configs.key_values import TYPES
from dsv_train.configs.load import load_config
from dsv_train.errors import UserError


def test_overrides_reach_a_typed_frozen_config():
    config = load_config(["optimizer.lr=1e-4", "model.patch=[2,1,1]", "attention.density=1"])
    assert config.optimizer.lr == 0.0001
    assert config.model.patch == (2, 1, 1)
    assert type(config.attention.density) is float
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.trainer.steps = 1


@pytest.mark.parametrize(
    "group, preset", [(group, name) for group, names in Files().groups().items() for name in names]
)
def test_every_preset_loads(group, preset):
    changed = load_config([f"{group}={preset}"]) != load_config()
    assert changed != ((group, preset) in [("model", "tiny"), ("attention", "dsv")])


def test_a_value_beats_a_preset_wherever_it_stands():
    config = load_config(["model.blocks=3", "optimizer.lr=0.5", "model=moviegen_2_7b"])
    assert (config.model.blocks, config.model.heads, config.optimizer.lr) == (3, 16, 0.5)


def test_the_paper_preset_has_the_papers_choices():
    paper = load_config(["attention=dsv_paper"]).attention
    assert (paper.group_size, paper.tile_size, paper.probes) == (32, 1, 0)
    assert (paper.mass, paper.threshold, paper.max_density) == (0.9, 0.01, 1)


@pytest.mark.parametrize(
    "text",
    [
        "a,b",
        "lr=3/run",
        "${HOME}",
        "café 视频 (1)",
        "C:\\clips\\",
        "007",
        "[x]",
        "it's",
        "???",
        "costs ${5",
        "C:\\${x}\\",
        "-x",
    ],
)
def test_text_is_taken_as_typed(text):
    config = load_config([f"data.path={text}", f"run.dir={text}"])
    assert config.data.path == config.run.dir == text


def test_hydra_habits_work():
    config = load_config(
        ["data.path='a,b'", "++trainer.steps=7", "checkpoint.every=${trainer.steps}"]
    )
    assert (config.data.path, config.checkpoint.every) == ("a,b", 7)
    assert load_config(["data.path=null"]).data.path is None


def test_text_is_interpolated_unless_it_is_escaped(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    config = load_config(
        [
            *("run.dir=${oc.env:SCRATCH}/é,${tag}=${optimizer.lr}", "+tag=a", "optimizer.lr=1e-4"),
            *("wandb.name=${hydra:runtime.choices.model} ${attention.rank}",),
            *(
                "sample.prompt=\\${optimizer.lr} ${price}",
                "sample.negative_prompt=${sample.prompt}",
            ),
        ]
    )
    assert config.run.dir == "/scratch/é,a=0.0001"
    assert config.wandb.name == "tiny 16"  # The rank follows from the size of a head.
    assert config.sample.prompt == config.sample.negative_prompt == "${optimizer.lr} ${price}"


def test_a_deleted_key_or_preset_leaves_the_defaults():
    assert load_config(["data=mixed", "~data.buckets"]).data.buckets == []
    assert load_config(["recipe=2_7b_130k", "~data"]).data.vae is None
    assert load_config(["+recipe=2_7b_130k", "~parallel"]).parallel.context == 1
    with pytest.raises(UserError, match=r"Did you mean optimizer\.lr"):
        load_config(["~optimizer.lrr"])


def test_the_cache_is_in_the_run_unless_it_is_named():
    assert Path(load_config(["run.dir=here"]).data.cache) == Path("here/cache")
    assert load_config(["run.dir=here", "data.cache=there"]).data.cache == "there"


def test_wandb_mode_follows_the_environment_unless_it_is_set(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert load_config().wandb.mode == "disabled"
    assert load_config(["wandb.mode=offline"]).wandb.mode == "offline"


@pytest.mark.parametrize(
    "override, fix",
    [
        ("trainer.step=5", "Did you mean trainer.steps?"),
        ("trainer.lr=0.1", "Did you mean optimizer.lr?"),
        ("+trainer.colour=red", "trainer.global_batch"),
        ("zzz=1", "dsv train --help"),
        ("trainer.steps", "key=value"),
        ("model=huge", "moviegen_2_7b"),
        ("attention=flash", "dense"),
        ("trainer.steps=many", "a whole number"),
        ("trainer.steps=2.5", "a whole number"),
        ("trainer.steps=1,2", "add --multirun"),
        ("run.dir=runs/${optimizer.lrr}", "optimizer.lrr"),
        ("run.dir=${run.dir}", "cannot be resolved"),
        ("run.dir=${hydra:job.nothing}", "job.nothing"),
        ("+unused=1", "dsv train --help"),
        ("optimizer=fast", "--config-dir"),
        ("+experiment=mine", "--config-dir"),
        ("hydra.run.dir=out", "run.dir"),
        ("presets.model=wan", "model=NAME"),
        ("trainer.steps=", "a whole number"),
        ("trainer.steps=null", "a whole number"),
        ("trainer.steps=${nothing}", "Give its value"),
        ("trainer.steps=0", "at least 1"),
        ("trainer.compile=maybe", "true or false"),
        ("attention.density=half", "a number or null"),
        ("attention.density=0", "above 0 and at most 1"),
        ("attention.density=10", "above 0 and at most 1"),
        ("attention.threshold=nan", "above 0"),
        ("attention.dispatch=never", "auto, always"),
        ("attention.min_density=1.5", "attention.min_density"),
        ("attention.rank=64", "model.head_size"),
        ("optimizer.lr=inf", "above 0"),
        ("model.patch=2", "square brackets"),
        ("model.patch=[1,2]", "model.patch=[1,2,2]"),
        ("model.patch=[1,0,2]", "model.patch=[1,2,2]"),
        ("model.patch=[1,a,2]", "model.patch=[1,2,2]"),
        ("model.head_size=100", "96, 128"),
        ("run.seed=-1", "at least 0"),
        ("run.dir=", "Name a folder"),
        ("run.dir=null", "Give it a value"),
        ("data.cache=", "Give it a value"),
        ("trainer.steps=???", "a whole number"),
        ("checkpoint.milestones=1000", "checkpoint.milestones=[1000,5000]"),
        ("data.buckets=17x256x448", "data.buckets=[17x256x448,17x448x256]"),
        ("wandb.mode=on", "online, offline, disabled"),
    ],
)
def test_a_bad_override_names_the_key_and_the_fix(override, fix):
    with pytest.raises(UserError, match=re.escape(fix)) as caught:
        load_config([override])
    assert override.lstrip("+").partition("=")[0] in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_window_needs_a_density():
    with pytest.raises(UserError, match=r"attention\.density=0\.125"):
        load_config(["attention=window", "attention.density=null"])


def test_a_prompt_keeps_the_quotations_at_its_ends():
    prompt = '"Stop", says a sign, then "Go"'
    assert load_config([f"sample.prompt={prompt}"]).sample.prompt == prompt


@pytest.mark.parametrize("key", [key for key, hint in TYPES.items() if get_origin(hint) is list])
def test_the_example_for_a_list_can_be_used(key):
    with pytest.raises(UserError, match="square brackets") as error:
        load_config([f"{key}=3"])
    example = str(error.value).partition("as in ")[2].removesuffix(".")
    section, name = key.split(".")
    assert getattr(getattr(load_config([example]), section), name)

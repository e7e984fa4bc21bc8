"""A command that names a run starts from the config that the run has saved."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from dsv_train.configs.command_line import parse_command_line
from dsv_train.configs.load import config_of, load_config, read_config
from dsv_train.configs.schema import saved_config
from dsv_train.configs.training_config import WandbConfig
from dsv_train.errors import UserError
from dsv_train.training.run.run_folder import write_config
from tests.training.run.caches import write_cache

LARGE = "recipe=2_7b_130k"
AS_FILE = "--config-dir", "run", "--config-name", "config"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_MODE", raising=False)


def launch(*words, folder="run", saves=True):
    config = load_config([f"run.dir={folder}", *words], "train")
    Path(folder, "checkpoints/step_00000001" * saves).mkdir(parents=True, exist_ok=True)
    write_config(config)
    return config


@pytest.mark.parametrize("presets", [[], [LARGE], ["attention=window"], ["recipe=wan_14b_lora"]])
def test_a_resume_keeps_every_key_whether_or_not_it_names_the_presets_again(presets):
    keys = "optimizer.lr=7e-6", "attention.warmup_steps=7", "data.text_tokens=9", "data.fps=null"
    first = launch(*presets, *keys)
    assert launch() == launch(*presets) == launch("data.fps=null") == first
    assert launch("trainer.steps=9") == replace(first, trainer=replace(first.trainer, steps=9))


def test_another_preset_replaces_the_keys_of_the_one_before():
    launch(LARGE, "attention=window", "attention.threshold=0.5")
    same = load_config([LARGE, "attention.threshold=0.5"]).attention
    assert launch("attention=dsv").attention == same
    assert launch("attention=dsv_paper").attention.rank == 16
    assert launch("attention=dsv").attention.rank == 32
    assert launch("attention.kind=dense").attention.kind == "dense"
    assert launch("attention=dsv").attention.kind == "dsv"


def test_a_run_without_a_record_of_its_presets_keeps_its_keys_too():
    first = launch(LARGE, "optimizer.lr=7e-6", "attention=window")
    tree = yaml.safe_load(Path("run/config.yaml").read_text())
    del tree["presets"], tree["attention"]["summaries"], tree["optimizer"]["kind"]
    tree["wandb"]["name"] = "${not.a.key}"
    Path("run/config.yaml").write_text(yaml.safe_dump(tree))
    attention, wandb = replace(first.attention, summaries=False), WandbConfig(name="${not.a.key}")
    as_it_ran = replace(first, attention=attention, wandb=wandb)
    assert load_config(["run.dir=run", LARGE, "attention=window"]) == as_it_ran
    assert read_config(Path("run/config.yaml")) == as_it_ran
    assert not load_config([*AS_FILE, "run.dir=new"]).attention.summarises
    assert load_config(["run.dir=run", "attention=dsv"]).attention.density is None
    assert (
        load_config(["run.dir=run", "model=tiny"]).model.blocks == 4
    )  # For the trainer to refuse.


def test_empty_text_that_the_first_release_saved_means_the_default():
    first = launch("sample.negative_prompt=", "attention.summaries=false")
    tree = yaml.safe_load(Path("run/config.yaml").read_text())
    del tree["presets"]
    tree["parallel"]["rates"] = tree["plan"]["profile"] = tree["bench"]["run"] = ""
    tree["bench"]["dir"] = " "
    Path("run/config.yaml").write_text(yaml.safe_dump(tree))
    assert saved_config(tree) == read_config(Path("run/config.yaml")) == launch() == first
    assert first.sample.negative_prompt == ""


def test_a_file_of_the_users_applies_again_and_a_deleted_key_has_its_default():
    Path("mine.yaml").write_text("optimizer: {lr: 0.1}\ndata:\n  path: ???")
    launch("--config-name=mine", "data.path=videos", "trainer.steps=7", "run.seed=3")
    Path("mine.yaml").write_text("optimizer: {lr: 0.2}\ndata:\n  path: ???")
    config = launch("--config-name=mine", "~trainer.steps")
    assert (config.optimizer.lr, config.data.path) == (0.2, "videos")
    assert (config.trainer.steps, config.run.seed) == (150, 3)


@pytest.mark.parametrize(
    "text", ["${HOME} ${", "\\${optimizer.lr}", "a\\\\\\${run.dir}", "???", "1e3"]
)
def test_text_survives_being_saved(text):
    prompt = launch(f"sample.prompt={text}").sample.prompt
    assert read_config(Path("run/config.yaml")).sample.prompt == prompt
    assert launch().sample.prompt == load_config([*AS_FILE]).sample.prompt == prompt


def test_the_time_limit_is_of_one_launch_and_the_environment_cannot_turn_wandb_on(monkeypatch):
    launch("trainer.max_hours=1", "wandb.mode=offline")
    monkeypatch.setenv("WANDB_MODE", "online")
    assert (launch().trainer.max_hours, launch().wandb.mode) == (None, "offline")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert launch().wandb.mode == "disabled"


@pytest.mark.parametrize("ranks, layout", [(16, (4, 2, 4)), (6, (2, 2, None)), (1, (1, 1, None))])
def test_a_resume_keeps_as_much_of_its_layout_as_fits_its_ranks(ranks, layout):
    launch("parallel.context=4", "parallel.replicas=2", "parallel.head_ranks=4")
    parallel = config_of(parse_command_line(["run.dir=run"]), "train", ranks).parallel
    assert (parallel.context, parallel.replicas, parallel.head_ranks) == layout


def test_the_file_that_trained_on_many_ranks_samples_on_one():
    Path("mine.yaml").write_text("parallel: {context: 4}")
    for typed, context in ([], 1), (["parallel.context=2"], 2):
        line = parse_command_line(["--config-name", "mine.yaml", *typed])
        assert config_of(line, "sample", 1).parallel.context == context


def test_a_run_is_read_from_another_folder_and_after_a_move(tmp_path, monkeypatch):
    Path("videos").mkdir()
    launch("data.path=videos", "data.vae=on/the_hub", folder="runs/a")
    monkeypatch.chdir("videos")
    data = load_config(["run.dir=../runs/a"]).data
    assert (data.path, data.vae) == (str(tmp_path / "videos"), "on/the_hub")
    assert Path(data.cache).resolve() == tmp_path / "runs/a/cache"
    monkeypatch.chdir(tmp_path)
    Path("runs/a").rename("moved")
    config = load_config(["run.dir=moved"])
    assert (config.run.dir, config.data.cache, config.data.path) == (
        "moved",
        "moved/cache",
        "videos",
    )


def test_a_saved_config_repeats_its_run_in_a_new_folder_with_a_cache_of_its_own():
    first = launch(LARGE, "checkpoint.start_from=earlier", "data.path=videos")
    data, run = replace(first.data, cache="new/cache"), replace(first.run, dir="new")
    assert load_config([*AS_FILE, "run.dir=new"]) == replace(first, data=data, run=run)
    assert load_config([*AS_FILE, "run.dir=new", "attention=dense"]).attention.kind == "dense"


def test_a_repeat_keeps_a_cache_that_was_the_whole_dataset():
    write_cache(Path("run/cache"))
    launch()
    assert load_config([*AS_FILE, "run.dir=new"]).data.cache == "run/cache"


def test_the_encoders_follow_another_pretrained_model_unless_they_were_set():
    other = "Wan-AI/Wan2.1-T2V-14B-Diffusers"
    launch("recipe=wan_1_3b", "data.text_encoder=mine", "data.text_tokens=9")
    config = load_config([*AS_FILE, "run.dir=new", f"model.pretrained={other}"])
    assert (config.model.blocks, config.data.vae) == (40, other)
    assert (config.data.text_encoder, config.data.text_tokens) == ("mine", 9)


def test_other_commands_read_a_run_only_if_they_name_it():
    launch(LARGE, "sample.prompt=a cat", "export.precision=bf16", folder="runs/default")
    named = ["run.dir=runs/default"]
    assert load_config([], "train").model.blocks == load_config(named, "plan").model.blocks == 32
    assert load_config([], "plan").model.blocks == load_config().model.blocks == 4
    assert load_config(named, "export").export.precision == "bf16"
    config = load_config(named, "sample")
    assert (config.sample.prompt, config.parallel.context) == ("a cat", 1)
    assert load_config([*named, "sample.prompts=file"], "sample").sample.prompt is None
    assert load_config([*named, "sample.source=other"], "sample").sample.prompt is None


def test_unsetting_one_of_two_alternatives_keeps_the_other():
    launch("data.path=videos", "sample.prompt=a cat")
    config = launch("data.datasets=[]", "sample.prompts=null")
    assert (config.data.path, config.sample.prompt) == ("videos", "a cat")


def test_a_mistake_in_an_edited_config_names_the_file():
    launch()
    path = Path("run/config.yaml")
    path.write_text(path.read_text().replace("  beta1:", "  beta3:"))
    with pytest.raises(UserError, match=r"In run/config\.yaml: optimizer\.beta3 is not"):
        launch()


@pytest.mark.parametrize(
    "first, second, is_kept",
    [
        (["model=wan", "data.path=a"], [], True),
        (["model=wan", "data.path=a"], ["trainer.steps=9", "data.cache=elsewhere"], True),
        (["model=wan", "data.path=a"], ["model=wan"], True),
        (["model=wan", "data.path=a"], ["data.path=b"], True),
        (["model=wan", "data.cache=a"], ["model=wan"], True),
        (["model.blocks=9", "data.path=a"], ["data.path=a"], True),
        ([], ["trainer.steps=9"], True),
        (["model=wan", "data.path=a"], ["model=wan", "data.path=b"], False),
        ([LARGE, "data.cache=a"], [LARGE, "data.cache=a"], False),
        (["model.blocks=9", "data.path=a"], ["model.blocks=9", "data.path=a"], False),
        (["--config-name=mine"], ["--config-name=mine"], False),
    ],
)
def test_a_launch_that_saved_nothing_is_replaced_by_a_whole_command(first, second, is_kept):
    Path("mine.yaml").write_text("trainer: {steps: 7}")
    launch(*first, "optimizer.lr=10", saves=False)
    assert (launch(*second, saves=False).optimizer.lr == 10) == is_kept


def test_the_default_folder_supplies_keys_only_once_it_has_a_checkpoint():
    launch(LARGE, folder="runs/default", saves=False)
    assert load_config([], "train") == load_config()


def test_a_repeat_and_a_copy_write_nothing_into_the_first_run():
    launch("data.path=videos", "export.dir=${run.dir}/out", "data.cache=${run.dir}/latents")
    shutil.copytree("run", "copy")
    for folder, words in ("new", AS_FILE), ("copy", ()):
        config = load_config([*words, f"run.dir={folder}"])
        assert (config.export.dir, config.data.cache) == (f"{folder}/out", f"{folder}/latents")
    assert load_config(["run.dir=run/"]).data.cache == "run/latents"
    with pytest.raises(UserError, match=r"names run\.dir=run\. Add run\.dir=copy"):
        load_config(["--config-dir=copy"])


def test_a_repeat_chooses_again_the_defaults_of_another_model_or_codec():
    launch("objective.shift=12")  # As a run on pixels saves it.
    repeat = *AS_FILE, "run.dir=new"
    assert load_config([*repeat, "model=wan"]).attention == load_config(["model=wan"]).attention
    assert load_config([*repeat, "data.vae=mine"]).objective.shift is None
    assert load_config(repeat).objective.shift == 12
    launch("attention=dsv_paper")
    assert load_config([*repeat, "model=wan"]).attention.rank == 16


def test_a_copy_in_which_only_the_pretrained_model_was_edited_is_refused():
    launch("model=wan")
    text = Path("run/config.yaml").read_text()
    name = "pretrained: Wan-AI/Wan2.1-T2V-"
    Path("mine.yaml").write_text(text.replace(f"{name}1.3B", f"{name}14B"))
    with pytest.raises(UserError, match=r"In mine\.yaml: model\.\w+=\d+ does not fit"):
        load_config(["--config-name=mine", "run.dir=new"])


def test_the_folder_is_named_by_the_final_values():
    config = load_config(["run.dir=b${model.blocks}_r${attention.rank}", "model=wan"])
    assert (config.run.dir, config.data.cache) == ("b30_r32", "b30_r32/cache")


def test_the_text_of_one_dataset_is_taken_as_typed():
    launch(
        "data.datasets=[a]", "data.datasets.0.path=2024_01", "data.datasets.0.caption_prefix=[x]"
    )
    assert launch().data.datasets == [{"path": "2024_01", "caption_prefix": "[x]"}]

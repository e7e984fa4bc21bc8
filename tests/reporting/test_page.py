"""`dsv report`, from the folders of real runs to the page."""

import base64
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from dsv_train.commands import report
from dsv_train.configs.command_configs import ReportConfig
from dsv_train.configs.load import load_config
from dsv_train.data.h264 import write_video
from dsv_train.errors import UserError
from dsv_train.reporting import curves, heat_maps, page, query, samples
from dsv_train.reporting.overview import differences, summary
from dsv_train.reporting.runs import read_runs
from dsv_train.sampling.sample_folder import list_videos
from dsv_train.training.run.run_folder import write_config
from tests.training.run.caches import write_cache
from tests.training.run.results import arguments, rows_of, train_here

MARKUP = '</figcaption><script>alert("x")</script> & {{ 7 * 7 }} $\\frac$ 猫'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = "".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def each(self, tag, attribute):
        return [attributes[attribute] for name, attributes in self.tags if name == tag]


def add_videos(folder, captions):
    folder.mkdir(parents=True)
    for shade, name in enumerate(captions):
        write_video(folder / name, np.full((2, 16, 16, 3), 9 * shade, np.uint8), 8)
    list_videos(folder, captions)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train_here(folder, write_cache(folder / "cache").folder, "validation.videos=0")
    return folder


@pytest.fixture
def run_dir(trained, tmp_path):
    """A copy, so every test also shows that a run may move."""
    return shutil.copytree(trained, tmp_path / "dsv")


def test_runs_side_by_side_in_one_file(run_dir, tmp_path):
    window, begun = tmp_path / "<b>window", tmp_path / "begun"
    train_here(window, run_dir / "cache", "attention=window", "validation.every=0")
    shutil.rmtree(window / "checkpoints")
    begun.mkdir()
    write_config(load_config(arguments(begun, "absent", "attention=dense")))
    add_videos(run_dir / "samples", {"a.mp4": MARKUP})
    for step in 3, 9:
        add_videos(run_dir / "validation" / f"step_{step:08d}", {"0.mp4": f"made at {step}"})
    report.run(load_config([f"report.runs=[{run_dir},'{window}',{begun}]", "report.heads=[1]"]))

    shown = Page(run_dir / "comparison.html")
    assert MARKUP in shown.texts and "<b>window" in shown.texts
    assert not {"script", "b", "link"} & {tag for tag, _ in shown.tags}
    assert all(source.startswith("data:image/") for source in shown.each("img", "src"))
    _, sample = shown.each("video", "src")
    assert base64.b64decode(sample.partition(",")[2]) == (run_dir / "samples/a.mp4").read_bytes()
    assert "made at 3" in shown.texts
    media = [tag for tag, _ in shown.tags if tag in ("video", "table", "img")]
    assert media[:3] == ["video", "video", "table"]
    assert shown.each("img", "alt") == [
        *(
            f"{loss} loss against {x}"
            for loss in ("Training", "Held-out")
            for x in ("steps", "time")
        ),
        *("Learning rate", "Gradient norm"),
        *("Keys skipped", "Loss gap", "Predictor loss", "Kept mass"),
        *("Keys skipped, by block", "Keys skipped, by head", "Keys skipped at step 6"),
        *("Kept mass, by block", "Predictor loss, by block", "Keys skipped, by block"),
        *("The clip", "Block 0, head 1", "Block 1, head 1"),
    ]
    assert shown.text.count("of this query's attention") == 2
    assert shown.text.count("The run has no checkpoint.") == 2
    assert "No step has been recorded yet." in shown.texts


def test_a_block_that_trained_dense_is_shown_dense(run_dir, tmp_path):
    keys = "attention.dispatch=auto", "attention.mass=0.95", "validation.every=0"
    train_here(tmp_path / "dense", run_dir / "cache", *keys, "attention.min_density=0")
    last = rows_of(tmp_path / "dense")[-1]
    assert last["sparse_blocks"] == 0 < last["predictor_loss"]
    view = query.view_query(tmp_path / "dense", ReportConfig())
    assert [head.kept for head in view.heads] == [None] * 4


def test_a_run_with_nothing_yet_says_so(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    report.run(load_config([f"run.dir={tmp_path}"]))
    shown = Page(tmp_path / "report.html")
    assert not shown.each("img", "alt") and "no readable config.yaml" in shown.texts


def test_the_table_and_the_curves_hold_the_run_s_numbers(run_dir, tmp_path, monkeypatch):
    other = tmp_path / "seed_1" / "dsv"
    other.mkdir(parents=True)
    write_config(load_config(arguments(other, "elsewhere", "run.seed=1", "validation.videos=0")))
    runs, rows = read_runs([run_dir, other], "report.runs"), rows_of(run_dir)
    assert [run.name for run in runs] == ["dsv", "seed_1/dsv"]
    assert differences(runs) == {"run.seed": ["0", "1"]}
    assert summary(runs)["Steps"] == ["7 of 7", "0 of 7"]
    assert summary(runs)["Latest held-out loss"][0] == f"{rows[5]['val_loss']:.4f} at step 6"

    monkeypatch.setattr(curves, "as_svg", lambda figure: figure.axes[0].lines[0].get_xydata())
    panels = curves.loss_panels(runs) + curves.optimizer_panels(runs) + curves.sparsity_panels(runs)
    drawn = {panel.title: panel.source for panel in panels}
    assert drawn["Learning rate"][:, 1].tolist() == [r["lr"] for r in rows]
    assert drawn["Gradient norm"][:, 1].tolist() == [r["grad_norm"] for r in rows]
    assert drawn["Training loss against steps"].tolist() == [[r["step"], r["loss"]] for r in rows]
    seconds = np.cumsum(runs[0].history.curves["step_seconds"])
    wanted = [[0, rows[0]["initial_val_loss"]]]
    wanted += [[seconds[n], rows[n]["val_loss"]] for n in (2, 5)]
    assert drawn["Held-out loss against time"].tolist() == wanted
    masses = [(r["block_0/kept_mass"] + r["block_1/kept_mass"]) / 2 for r in rows]
    assert drawn["Kept mass"][:, 1] == pytest.approx(masses)


def test_a_head_s_figure_is_drawn_from_its_step_on(tmp_path, monkeypatch):
    rows = [{"step": step, "block_0/sparsity": 0} for step in range(1, 11)]
    for step, first, second in (4, 0, 0.25), (8, 0.5, 0.75):
        rows[step - 1] |= {"block_0/head_0/sparsity": first, "block_0/head_1/sparsity": second}
    (tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    monkeypatch.setattr(heat_maps, "as_svg", lambda figure, dpi: figure.axes[0].collections[0])
    drawn = {p.title: p.source for p in heat_maps.heat_map_panels(*read_runs([tmp_path], ""))}
    mesh = drawn["Keys skipped, by head"]
    assert mesh.get_coordinates()[0, :, 0].tolist() == [4, 8, 11]
    assert mesh.get_array().tolist() == [[0, 0.5], [0.25, 0.75]]


def test_scores_share_a_row_only_if_they_share_a_model(tmp_path):
    distance = {"value": 1234.5, "samples": 4, "real_clips": 6, "size": "9x16x16"}
    files = {
        "a": {"fvd": distance | {"model": "i3d.pt"}, "frechet_distance": distance | {"model": "x"}},
        "b": {"frechet_distance": distance | {"model": "y"}},
        "damaged": {"fvd": 3},
    }
    for name, scores in files.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.jsonl").touch()
        (tmp_path / name / "evaluation.json").write_text(json.dumps(scores))
    cell = "1,234.50 (4 samples, 6 real clips, 9x16x16), origin not recorded"
    nothing = "\N{EN DASH}"
    rows = summary(read_runs([tmp_path / name for name in files], "report.runs"))
    assert {heading: rows[heading] for heading in rows if heading.startswith("F")} == {
        "FVD": [cell, nothing, nothing],
        "Fréchet distance on x": [cell, nothing, nothing],
        "Fréchet distance on y": [nothing, cell, nothing],
    }


@pytest.mark.parametrize(
    "lost, asked, note",
    [
        ("cache", {}, "cache, does not exist"),
        ("checkpoints/step_00000007/model", {}, "is damaged"),
        (None, {"blocks": [2]}, "Give numbers from 0 to 1"),
        (None, {"query": []}, "Left out"),
    ],
)
def test_a_query_that_cannot_be_shown_leaves_a_note(lost, asked, note, run_dir):
    if lost:
        shutil.rmtree(run_dir / lost)
    (panel,) = page._query_panels(ReportConfig(**asked), *read_runs([run_dir], "run.dir"))
    assert panel.source is None and note in panel.caption


def test_the_query_is_where_it_was_asked_for(trained):
    view = query.view_query(trained, ReportConfig(query=[1, 0, 0.55]))
    assert (view.step, view.place, view.frames.shape) == (7, (2, 0, 5), (3, 40, 40, 3))


def test_a_large_model_is_not_run_on_a_cpu(trained, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match="131,072 tokens needs a GPU"):
        query._device(load_config(["model=moviegen_2_7b"]).model, 131_072)


def test_videos_past_the_size_limit_are_counted(run_dir, monkeypatch):
    add_videos(run_dir / "samples", {f"{n}.mp4": str(n) for n in range(10)})
    (run_dir / "samples" / "2.mp4").unlink()
    monkeypatch.setattr(samples, "_MOST_BYTES", 2.5 * (run_dir / "samples/1.mp4").stat().st_size)
    lost, *shown, rest = samples.sample_panels(*read_runs([run_dir], "run.dir"))
    assert "2.mp4 cannot be read" in lost.caption and rest.caption.endswith(" 7 more.")
    assert [panel.caption for panel in shown] == ["3", "4"]


@pytest.mark.parametrize(
    "override, message",
    [
        ("run.dir={}/cache", r"run\.dir names .* neither metrics\.jsonl nor"),
        ("report.output={}/config.yaml/page.html", r"report\.output=.* cannot be written"),
        ("report.query=[0.5,0.5]", "not a place in a clip"),
        ("report.query=[3,40,40]", "at most 1"),
        ("report.heads=[-1]", "at least 0"),
    ],
)
def test_a_mistake_names_its_fix(override, message, trained):
    with pytest.raises(UserError, match=message):
        report.run(load_config([f"run.dir={trained}", override.format(trained)]))

"""The distance against a reference of another form, and the extractors on stand-in weights."""

import hashlib
import warnings

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from dsv_train.errors import UserError
from dsv_train.evaluation import extractors
from dsv_train.evaluation.extractors import I3D_FILE, load_extractor, load_i3d
from dsv_train.evaluation.frechet import extract, frechet_distance

CPU = torch.device("cpu")


def reference_distance(a, b):
    """From the centred data's singular values, with neither covariances nor a matrix root."""
    x, y = ((each - each.mean(0)) / np.sqrt(len(each) - 1) for each in (a, b))
    between = np.linalg.svd(x @ y.T, compute_uv=False).sum()
    return np.square(a.mean(0) - b.mean(0)).sum() + (x**2).sum() + (y**2).sum() - 2 * between


class StandInI3D(nn.Module):
    """Has the real one's signature, and gives each colour's mean in the first and last frame."""

    def forward(
        self, x: Tensor, rescale: bool = False, resize: bool = False, return_features: bool = False
    ) -> Tensor:
        if rescale:
            x = x / 127.5 - 1
        if resize:
            x = x.view(-1, 1, x.shape[3], x.shape[4]).mean((2, 3)).view(x.shape[:3])
        logits = torch.cat([x[:, :, 0], x[:, :, -1]], 1)
        return logits if return_features else logits.softmax(1)


def save_stand_in_i3d(folder, monkeypatch):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit")
        torch.jit.script(StandInI3D()).save(folder / I3D_FILE)
    checksum = hashlib.sha256((folder / I3D_FILE).read_bytes()).hexdigest()
    monkeypatch.setattr(extractors, "I3D_SHA256", checksum)
    return folder / I3D_FILE


def random_clips(count, frames):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, frames, 6, 8, 3), dtype=torch.uint8, generator=generator)


@pytest.mark.parametrize("real, generated, features", [(300, 200, 24), (5, 9, 400)])
def test_the_distance_matches_a_reference(real, generated, features):
    random = np.random.default_rng(0)
    a = random.normal(size=(real, features)) @ random.normal(size=(features, features))
    b = random.normal(1, size=(generated, features)) @ random.normal(size=(features, features))
    ours = frechet_distance(torch.from_numpy(a), torch.from_numpy(b))
    assert ours == pytest.approx(reference_distance(a, b), rel=1e-5)


def test_a_shifted_copy_is_as_far_as_the_shift_squared():
    a = torch.from_numpy(np.random.default_rng(0).normal(size=(50, 4)))
    assert frechet_distance(a, a + 3) == pytest.approx(4 * 3**2)
    assert 0 <= frechet_distance(a, a) < 1e-9


@pytest.mark.parametrize("place", ["file", "folder", "hub"])
def test_i3d_gets_clips_in_its_own_layout_and_range(place, tmp_path, monkeypatch):
    path = save_stand_in_i3d(tmp_path, monkeypatch)
    hub = {("someone/i3d", I3D_FILE): str(path)}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *address: hub[address])
    name = {"file": str(path), "folder": str(tmp_path), "hub": "someone/i3d"}[place]
    clips = random_clips(2, 9)
    means = clips.float().mean((2, 3)) / 127.5 - 1
    torch.testing.assert_close(load_i3d(name, CPU)(clips), means[:, [0, -1]].flatten(1))


def test_only_the_standard_weights_pass_for_i3d(tmp_path, monkeypatch):
    path = save_stand_in_i3d(tmp_path, monkeypatch)
    monkeypatch.undo()
    with pytest.raises(UserError, match=r"is not the standard .* goes in evaluate\.extractor"):
        load_i3d(str(path), CPU)
    with pytest.raises(UserError, match=r"No such file.* evaluate\.i3d=null"):
        load_i3d(str(tmp_path / "absent.pt"), CPU)


def test_an_image_model_sees_appearance_and_motion(tmp_path):
    import transformers

    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
    )
    model = transformers.Dinov2Model(config).eval()
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "BitImageProcessor", "do_resize": false, '
        '"do_center_crop": false, "image_mean": [0.5, 0.5, 0.5], "image_std": [0.1, 0.2, 0.4]}'
    )
    frames = random_clips(1, 2)[0]
    pixels = (frames / 255 - 0.5) / torch.tensor([0.1, 0.2, 0.4])
    a, b = model(pixels.permute(0, 3, 1, 2)).pooler_output.detach()

    cut, flicker = frames[[0, 0, 1, 1]], frames[[0, 1, 0, 1]]
    features = load_extractor(str(tmp_path), CPU)(torch.stack([cut, flicker]))
    wanted = [torch.cat([(a + b) / 2, (a - b).abs() * changes]) for changes in (1 / 3, 1)]
    torch.testing.assert_close(features, torch.stack(wanted))

    config.num_hidden_layers = 2
    config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="would be left random"):
        load_extractor(str(tmp_path), CPU)


@pytest.mark.parametrize(
    "extractor, fault",
    [
        (lambda clips: clips.float(), r"turned 2 clips into \[2, 1, 6, 8, 3\]"),
        (lambda clips: torch.zeros(1, 4), "one row of features for each clip"),
        (lambda clips: torch.full((2, 4), torch.nan), "not finite"),
    ],
)
def test_an_extractor_that_misbehaves_is_named(extractor, fault):
    with pytest.raises(UserError, match=rf"evaluate\.extractor .*{fault}"):
        extract([random_clips(2, 1)], {"evaluate.extractor": extractor})

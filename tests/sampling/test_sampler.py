import numpy as np
import pytest
import torch

from dsv_train.configs.command_configs import SampleConfig
from dsv_train.sampling.sampler import Flow, Text, denoise, linear_quadratic, make_scheduler

MEAN, DEVIATION = 2.0, 0.5


def gaussian_flow(x, time):
    """The exact velocity when the data are normal: it carries noise z to MEAN + DEVIATION z."""
    variance = (1 - time) ** 2 * DEVIATION**2 + time**2
    return (time - (1 - time) * DEVIATION**2) / variance * (x - (1 - time) * MEAN) - MEAN


@pytest.mark.parametrize("shift", [1, 3])
@pytest.mark.parametrize("name", ["euler", "linear_quadratic", "heun", "unipc", "dpm"])
def test_every_scheduler_carries_noise_to_the_data(name, shift):
    noise = torch.linspace(-2, 2, 24).view(1, 8, 3)
    shares = []
    end = denoise(
        gaussian_flow, noise, SampleConfig(scheduler=name, steps=200), shift, shares.append
    )
    torch.testing.assert_close(end, MEAN + DEVIATION * noise, atol=0.025, rtol=0)
    assert sum(shares) == pytest.approx(1)


def test_euler_shifts_even_times_once():
    sigmas = make_scheduler("euler", 4, 3.0).sigmas
    assert sigmas.tolist() == pytest.approx([1, 0.9, 0.75, 0.5, 0])


@pytest.mark.parametrize("steps", [2, 7, 50])
def test_the_linear_quadratic_times_are_those_of_mochis_pipeline(steps):
    from diffusers.pipelines.mochi.pipeline_mochi import linear_quadratic_schedule

    expected = linear_quadratic_schedule(steps, threshold_noise=steps // 2 / 1000)
    np.testing.assert_allclose(linear_quadratic(steps), expected, atol=1e-12)


@pytest.mark.parametrize("guidance, expected, passes", [(0, 1, 2), (1, 3, 1), (4, 9, 2)])
def test_guidance_leads_away_from_the_negative_prompt(guidance, expected, passes):
    times = []

    def model(tokens, time, text, mask, layout):
        times.extend(time.tolist())
        return tokens + text.sum()

    prompt, negative = (Text(torch.full((1, 1, 1), x), torch.ones(1, 1) > 0) for x in (3.0, 1.0))
    flow = Flow(model, None, torch.float32, prompt, negative, guidance)
    assert flow(torch.zeros(1, 1, 1), 0.25).item() == expected
    assert times == [0.25] * passes


@pytest.mark.parametrize("name", ["unipc", "dpm"])
def test_steps_so_close_that_they_share_a_timestep_are_all_taken(name):
    assert len(set(make_scheduler(name, 100, 20.0).timesteps[:2].tolist())) == 1
    config = SampleConfig(scheduler=name, steps=100)
    end = denoise(lambda x, time: torch.ones_like(x), torch.ones(1, 2, 3), config, 20.0)
    torch.testing.assert_close(end, torch.zeros_like(end), atol=1e-3, rtol=0)


def test_a_pass_in_bf16_keeps_no_copy_of_the_weights():
    def model(tokens, *_):
        assert torch.is_autocast_enabled("cpu") and not torch.is_autocast_cache_enabled()
        return tokens

    text = Text(torch.ones(1, 1, 1), torch.ones(1, 1) > 0)
    assert Flow(model, None, torch.bfloat16, text, text, 1)(torch.ones(1, 1, 1), 0.5).item() == 1

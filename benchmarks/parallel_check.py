"""Check the correctness and the speed of context parallelism on real GPUs.

    torchrun --standalone --nproc-per-node=8 benchmarks/parallel_check.py [--tokens N]

It compares every split of one block's attention with one GPU alone and with the cost model, then
trains a small model on all ranks and on one. It exits with 1 if a result is wrong.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dsv_train.attention.context_attention import ContextAttention
from dsv_train.attention.selectors import Selector, Share
from dsv_train.configs.load import load_config
from dsv_train.data import Batch
from dsv_train.kernels.summarised_attention import attend_selected
from dsv_train.parallel.exchange import Link
from dsv_train.parallel.mesh import Mesh, build_mesh
from dsv_train.parallel.parallel_config import ParallelConfig, divisors
from dsv_train.parallel.planning.cost import Demand, Job, Passes, plan_bytes, plan_seconds
from dsv_train.parallel.planning.fetch_survey import Survey
from dsv_train.parallel.planning.network import measured_network
from dsv_train.parallel.planning.rates import load_rates
from dsv_train.parallel.planning.solver import solve
from dsv_train.parallel.process import process_group
from dsv_train.parallel.rank_plan import splits_by_sequence, token_bounds
from dsv_train.peers import local_ranks, world_size
from dsv_train.simulation.replay import random_selector
from dsv_train.training.step import train_step
from dsv_train.training.trainer import build_trainer

Say = Callable[[str], None]
Tensors = tuple[Tensor, ...]

HEADS = 16
SMALL_RUN = """
model.blocks=2 model.heads=6 model.patch=[1,1,1] trainer.precision=fp32 trainer.global_batch=1
trainer.recompute=keep_attention attention.warmup_steps=2 attention.threshold=100
attention.density=0.4 attention.dispatch=always
"""
TOLERANCE = {torch.bfloat16: 2e-2, torch.float32: 1e-4}


def passes_of(attend: Callable[..., Tensor], tensors: Tensor) -> Tensors:
    """The output, and the gradients of q, k and v."""
    *inputs, grad = tensors
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = attend(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, grad)


def slowest_seconds(run: Callable[[], Tensors], mesh: Mesh) -> float:
    times = []
    for _ in range(3):
        mesh.world.sum(torch.zeros(1, device=mesh.device)).item()
        start = time.perf_counter()
        run()[1].sum().item()
        times.append(time.perf_counter() - start)
    return mesh.world.stack(torch.tensor(np.median(times), device=mesh.device)).max().item()


def survey_shares(
    mesh: Mesh, tokens: int, selector: Selector, q: Tensor, k: Tensor
) -> dict[int, tuple[float, ...]]:
    survey = Survey(mesh, 1, HEADS)
    exchange = survey.exchange(tokens)
    survey.record(0, exchange, selector(q, k, Share(None, exchange.first_token, exchange.gather)))
    return {cells: tuple(shares[0]) for cells, shares in survey.collect()[1].items()}


def check_attention(mesh: Mesh, job: Job, counts: tuple[int, ...] | None, say: Say) -> bool:
    device, ranks = mesh.device, mesh.context
    dtype = torch.bfloat16 if job.passes.itemsize == 2 else torch.float32
    generator = torch.Generator(device).manual_seed(0)
    shape = (4, 1, job.tokens, HEADS, job.head_size)
    whole = torch.randn(shape, generator=generator, dtype=dtype, device=device).transpose(2, 3)
    ours = slice(*token_bounds(job.tokens, ranks.size)[ranks.rank : ranks.rank + 2])
    part = whole[:, :, :, ours]
    selector, demand = None, Demand()
    if counts is not None:
        selector = random_selector(job, counts, device)
        # Picking channels rounds nothing, so a near tie cannot fall two ways on two splits.
        channels = torch.eye(job.head_size, job.predictor_rank, device=device)
        selector.projection = channels.expand(2, HEADS, -1, -1)
        demand = Demand(counts, survey_shares(mesh, job.tokens, selector, *part[:2]))

    def alone(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if selector is None:
            return F.scaled_dot_product_attention(q, k, v)
        return attend_selected(q, k, v, selector(q, k, Share()), selector.knees)

    expected = torch.stack([x[:, :, ours] for x in passes_of(alone, whole)]).float()
    one_gpu = slowest_seconds(lambda: passes_of(alone, whole), mesh)
    all_right, chosen = True, solve(job, demand)
    for head_ranks in divisors(ranks.size):
        plan, link = solve(job, demand, head_ranks=head_ranks), Link(ranks)
        attend = ContextAttention(link, plan, job.tokens, device)

        def run(attend: ContextAttention = attend) -> Tensors:
            return passes_of(lambda q, k, v: attend(q, k, v, selector), part)

        errors = (torch.stack(run()) - expected).norm(dim=(3, 4)) / expected.norm(dim=(3, 4))
        error = ranks.stack(errors).max().item()
        sent = ranks.sum(torch.tensor(link.bytes_sent, device=device)).item()
        # A slice may fetch fewer keys than the survey counted for its whole head.
        bounded = counts is not None and plan.sequence_ranks > 1 and bool(plan.slices)
        predicted = plan_bytes(job, demand, plan)
        right = error < TOLERANCE[dtype] and (sent <= predicted if bounded else sent == predicted)
        seconds, all_right = slowest_seconds(run, mesh), all_right and right
        say(
            f"{'dense' if counts is None else 'sparse':7}{head_ranks:4} x {plan.sequence_ranks:<4}"
            f"{error:8.1e}{sent / 1e9:9.3f}{1e3 * seconds:10.1f}"
            f"{1e3 * plan_seconds(job, demand, plan):11.1f}{one_gpu / seconds:9.2f}  "
            f"{'ok' if right else 'WRONG'}{', chosen' * (plan == chosen)}"
        )
    return all_right


class RandomClips:
    latent_channels, text_dim = 4, 8

    def __init__(self, ranks: int) -> None:
        self.shapes = [(ranks + 1, 11, 13)]

    def batches(self, place: int) -> list[Batch]:
        generator = torch.Generator().manual_seed(place)
        latents = torch.randn(1, self.latent_channels, *self.shapes[0], generator=generator)
        text = torch.randn(1, 4, self.text_dim, generator=generator)
        return [Batch(latents, text, torch.ones(1, 4, dtype=torch.bool), [place], ["noise"])]


def check_training(mesh: Mesh, say: Say) -> bool:
    """Two dense steps and three sparse ones in fp32, with FSDP and checkpointing."""
    config = load_config(SMALL_RUN.split())
    data, curves = RandomClips(mesh.world.size), []
    for some in (mesh, Mesh(mesh.device)):
        layout = ParallelConfig(context=some.context.size)
        trainer = build_trainer(replace(config, parallel=layout), some, data)
        rows = [train_step(trainer, data.batches(place)) for place in range(5)]
        curves.append([(row["loss"], row["grad_norm"]) for row in rows])
    error = np.abs(np.divide(*curves) - 1).max()
    say(f"Training: loss and gradient norm within {error:.1e} of one GPU's.")
    return error < 1e-3


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tokens", type=int, help="131,072 by default, and a few on a CPU")
    parser.add_argument("--rates", help="a calibration file")
    arguments = parser.parse_args()
    with process_group() as device:
        size = world_size()
        on_gpu = device.type == "cuda"
        tokens = arguments.tokens or (2**17 if on_gpu else 256 * size + 37)
        if size == 1 or not splits_by_sequence(tokens, size):
            sys.exit("error: start it with torchrun on 2 ranks or more, with 128 tokens for each.")
        layout = ParallelConfig(context=size)
        mesh = build_mesh(layout, device)
        say = print if mesh.world.rank == 0 else lambda _: None
        network = measured_network(layout, local_ranks(), mesh)
        head_size, passes = 128 if on_gpu else 16, Passes(1, 2 if on_gpu else 4, "none")
        rates = load_rates(arguments.rates, head_size)
        job = Job(tokens, size, HEADS, head_size, network, rates, passes)
        say(f"{size} ranks, {tokens:,} tokens, {HEADS} heads of {head_size}. {network}")
        say("       head x seq    error  GB sent        ms  predicted  speed-up")
        counts = tuple(
            max(2, round(share * tokens / 64)) for share in np.geomspace(0.03, 0.4, HEADS)
        )
        results = [check_attention(mesh, job, each, say) for each in (None, counts)]
        results.append(check_training(mesh, say))
        say("All results are right." if all(results) else "Some results are WRONG.")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()

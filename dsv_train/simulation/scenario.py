"""The run to be simulated: a config, its clips and a number of GPUs."""

import logging
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from dsv_train.attention.context_plans import describe_job
from dsv_train.configs.schema import Config
from dsv_train.data import DataConfig, LatentCache
from dsv_train.data.cache.cache_keys import Recipe
from dsv_train.data.cache.standalone import unmet_settings
from dsv_train.data.encoders.codec import check_sizes, latent_shape
from dsv_train.errors import UserError
from dsv_train.models.families import Family
from dsv_train.models.pretrained import find_architecture
from dsv_train.parallel.planning.cost import Demand, Job, Passes, cell_lengths
from dsv_train.parallel.planning.network import assumed_network
from dsv_train.parallel.planning.solver import least_memory, solve
from dsv_train.parallel.rank_plan import Plan
from dsv_train.simulation.weight_counts import WeightCounts, count_weights
from dsv_train.sparsity.budgets import tile_count

logger = logging.getLogger(__name__)

_COMMON_VAE = {"channels": 16, "time": 4, "space": 8, "step": 4}
_ROOM_TO_REBALANCE = 2
_find_family = cache(find_architecture)


class Clips(NamedTuple):
    """The longest clips. Their channels are those of common encoders unless they are known."""

    tokens: int
    latent_channels: int = 16
    text_dim: int = 4096


def find_clips(config: Config) -> Clips:
    """From plan.tokens, a cache that is used alone, or the clip sizes and encoders' configs."""
    if config.plan.tokens is not None:
        return Clips(config.plan.tokens)
    if (alone := cache_used_alone(config.data)) is not None:
        tokens = max(math.prod(config.model.token_grid(shape)) for shape in alone.shapes)
        return Clips(tokens, alone.latent_channels, alone.text_dim)
    try:
        recipe = Recipe.of(config.data, {})
        codec, text_dim = recipe.codec, recipe.text_encoder["dim"]
    except UserError as error:
        # A login node often has no network, and a plan is still worth having there.
        name = config.data.vae
        if name is None or name.startswith(("/", ".", "~")) or Path(name).exists():
            raise
        codec, text_dim = dict(_COMMON_VAE), Clips(1).text_dim
        if config.model.pretrained:
            family = find_architecture(config.model)
            codec |= {"channels": family.latent_channels, "space": family.vae_scale}
            text_dim = family.text_dim
        cause = re.split(r" \(|\. ", str(error))[0]  # Without the Hub client's own long advice.
        logger.warning(
            "%s. Assuming a VAE that compresses 4x%dx%d; plan.tokens overrides it.",
            *(cause, codec["space"], codec["space"]),
        )
    check_sizes(config.data, codec, config.model.patch)
    grids = (config.model.token_grid(latent_shape(codec, size)) for size in config.data.sizes)
    return Clips(max(map(math.prod, grids)), codec["channels"], text_dim)


def cache_used_alone(config: DataConfig) -> LatentCache | None:
    """Training takes the clips of such a cache, whatever the defaults of the size keys are."""
    if config.source is None and config.cache is not None:
        with suppress(UserError):
            found = LatentCache(Path(config.cache).expanduser())
            if found.description["source"] and not unmet_settings(found.description, config):
                return found
    return None


@dataclass(frozen=True)
class Scenario:
    config: Config
    clips: Clips
    gpus: int
    settled: str | None = None  # What trainer.recompute=auto chose for the most blocks.

    @property
    def clips_per_rank(self) -> int:
        return self.config.trainer.global_batch * self.config.parallel.context // self.gpus

    @property
    def passes(self) -> int:
        """In a step."""
        return math.ceil(self.clips_per_rank / self.config.trainer.micro_batch)

    @property
    def shards(self) -> int:
        return self.gpus // self.config.parallel.replicas

    @cached_property
    def job(self) -> Job:
        config, trainer = self.config, self.config.trainer
        clips = min(trainer.micro_batch, self.clips_per_rank)
        itemsize = 4 if trainer.precision == "fp32" else 2
        passes = Passes(clips, itemsize, self.settled or trainer.recompute)
        network = assumed_network(config.parallel, config.plan.gpus_per_node)
        return describe_job(
            config.parallel, config.model, config.attention, network, passes, self.clips.tokens
        )

    @cached_property
    def family(self) -> Family | None:
        """None for our own DiT."""
        return _find_family(self.config.model) if self.config.model.pretrained else None

    @property
    def is_joint(self) -> bool:
        return self.family is not None and self.family.IS_JOINT

    @property
    def rows(self) -> int:
        """Tokens on the fullest rank in a pass, outside attention. Each rank has all joint text."""
        video = max(cell_lengths(self.job.tokens, self.job.ranks, 1))
        return self.job.passes.clips * (video + self.is_joint * self.config.data.text_tokens)

    @cached_property
    def weights(self) -> WeightCounts:
        return count_weights(self.config.model, self.clips.latent_channels, self.clips.text_dim)

    @property
    def parameters(self) -> int:
        return self.config.model.blocks * self.weights.block + self.weights.outside

    @property
    def trained_parameters(self) -> int:
        return self.config.model.blocks * self.weights.adapters or self.parameters

    @cached_property
    def widest_demand(self) -> Demand:
        """Every head keeps as many keys as any ever may. A steering guard may allow all."""
        attention = self.config.attention
        if attention.kind == "dense":
            return Demand()
        most = 1.0 if attention.is_steered else attention.most_density
        return Demand((tile_count(attention, most, self.clips.tokens),) * self.job.heads)

    @cached_property
    def attention_memory(self) -> float:
        """The bytes that one block's attention may take on a rank, which limits its plans."""
        config, parallel = self.config, self.config.parallel
        usual = parallel.attention_memory(config.plan.memory_gb * 1e9)
        if config.trainer.recompute != "auto" or parallel.attention_memory_gb:
            return usual
        # The rest of the memory is given away, so a later plan must not be able to claim it.
        least = least_memory(self.job, self.widest_demand, parallel.head_ranks)
        return max(1.01 * least, min(usual, _ROOM_TO_REBALANCE * least))

    def solve(self, demands: list[Demand]) -> list[Plan]:
        """Each block's plan, as the trainer would make it. Equal demands are solved once."""
        parallel, memory = self.config.parallel, self.attention_memory
        planned = cache(lambda n: solve(self.job, demands[n], memory, parallel.head_ranks))
        return [planned(demands.index(demand)) for demand in demands]

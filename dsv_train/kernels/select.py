"""Chooses each group's tiles of keys from low-rank scores: the entry point and its operator."""

from typing import Any

import torch
from torch import Tensor

from dsv_train.errors import UserError
from dsv_train.kernels.backends import load_backend
from dsv_train.kernels.operators import define_operator
from dsv_train.kernels.select_torch import tile_scores
from dsv_train.kernels.selection import Selection, count_runs

__all__ = ["SELECT_OP", "select_tiles", "tile_scores"]


def select_tiles(
    probes: Tensor,
    keys: Tensor,
    counts: Tensor,
    *,
    max_count: int,
    group_size: int,
    tile_size: int,
    first_group: int = 0,
    keep_own: bool = True,
    favoured: Tensor | None = None,
    squared: bool = False,
) -> Selection:
    """Keep, for each group, the tiles with the highest `tile_scores`.

    Ties go to the lower tile. The result is deterministic, and valid even for inputs that are
    not finite. A row does not depend on the other heads or groups in the call.

    probes: [B, H, G, P, R], low-rank queries with the softmax scale folded in.
    keys: [B, H, Sk, R], low-rank keys.
    counts: int32 [H], the tiles to keep for each head. Clamped to 1..max_count.
    max_count: K, the width of the result; at most the number of tiles.
    first_group: the place of these groups among the keys, when they are a shard of the clip.
    keep_own: the tiles that overlap a group's own tokens come first, inside its count.
    favoured: int32 [G, N], distinct tiles that come next, in this order, whatever their scores.
    squared: as in `tile_scores`.
    """
    _check_inputs(probes, keys, counts)
    _check_favoured(favoured, probes)
    tiles, row_counts = SELECT_OP(
        probes.detach(),
        keys.detach(),
        counts,
        max_count,
        group_size,
        tile_size,
        first_group,
        keep_own,
        favoured,
        squared,
    )
    return Selection(tiles, row_counts, group_size, tile_size)


def _check_inputs(probes: Tensor, keys: Tensor, counts: Tensor) -> None:
    if (
        probes.ndim != 5
        or keys.ndim != 4
        or probes.shape[:2] != keys.shape[:2]
        or probes.shape[4] != keys.shape[3]
        or counts.shape != keys.shape[1:2]
    ):
        raise UserError(
            f"probes, keys and counts have shapes {tuple(probes.shape)}, {tuple(keys.shape)} and "
            f"{tuple(counts.shape)}. Pass them as [batch, heads, groups, probes, rank], "
            "[batch, heads, keys, rank] and [heads]."
        )
    if probes.dtype != keys.dtype or not keys.is_floating_point() or counts.dtype != torch.int32:
        raise UserError(
            f"probes, keys and counts are {probes.dtype}, {keys.dtype} and {counts.dtype}. "
            "Cast the first two to one floating-point type, and counts to int32."
        )
    if keys.device != probes.device or counts.device != probes.device:
        raise UserError(f"probes are on {probes.device}. Move keys and counts there too.")


def _check_favoured(favoured: Tensor | None, probes: Tensor) -> None:
    if favoured is None:
        return
    wanted = (probes.shape[2:3], torch.int32, probes.device)
    if (favoured.shape[:-1], favoured.dtype, favoured.device) != wanted:
        raise UserError(
            f"favoured is {favoured.dtype} of shape {tuple(favoured.shape)} on {favoured.device}. "
            f"Pass it as int32 [groups, tiles] on {probes.device}."
        )


def _empty_outputs(
    probes: Tensor, keys: Tensor, counts: Tensor, max_count: int, *_: Any
) -> tuple[Tensor, Tensor]:
    rows = probes.shape[:3]
    return counts.new_empty((*rows, max_count)), counts.new_empty(rows)


def _select(
    probes: Tensor,
    keys: Tensor,
    counts: Tensor,
    max_count: int,
    group_size: int,
    tile_size: int,
    first_group: int,
    keep_own: bool,
    favoured: Tensor | None,
    squared: bool = False,
) -> tuple[Tensor, Tensor]:
    # The numbers are checked here, out of the compiler's sight, so that it puts no guard on them.
    if group_size < 1 or tile_size < 1 or first_group < 0:
        raise UserError(
            f"group_size={group_size} and tile_size={tile_size} must be at least 1, "
            f"and first_group={first_group} at least 0."
        )
    num_tiles = count_runs(keys.shape[2], tile_size)
    if not 1 <= max_count <= num_tiles:
        raise UserError(
            f"max_count={max_count} is out of range. "
            f"Set it between 1 and the number of tiles, {num_tiles}."
        )
    tiles, row_counts = _empty_outputs(probes, keys, counts, max_count)
    if tiles.numel():
        torch.clamp(counts[:, None].expand_as(row_counts), 1, max_count, out=row_counts)
        selection = Selection(tiles, row_counts, group_size, tile_size)
        backend = load_backend(keys.device, cpu="select_torch", cuda="select_triton")
        with torch.cuda.device_of(keys):
            backend.select(probes, keys, selection, first_group, keep_own, favoured, squared)
    return tiles, row_counts


# For a selective checkpointing policy, which can keep this operator's outputs.
SELECT_OP = define_operator("select_tiles", _select, _empty_outputs)

"""A checkpoint on the disk. Reading one needs no trainer, and runs no code from it."""

import hashlib
import json
import logging
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from dsv_train import storage
from dsv_train.configs.schema import Config, saved_config
from dsv_train.errors import UserError, check_version
from dsv_train.models.lora_update import LoraUpdate
from dsv_train.peers import ALONE, Peers
from dsv_train.sparsity.predictor import projections
from dsv_train.training.checkpoint.folders import list_checkpoints
from dsv_train.training.run.metric_rows import METRICS, origin_of_step

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
STATE, SUMS = "state.json", "SHA256SUMS"
PARTS = ("model", "ema", "optimizer", "predictors", "fixed")
_SUM_LINE = re.compile(rf"([0-9a-f]{{64}})  ({STATE}|\w+/[\w-]+\.safetensors)")
_READERS = 4


class DamagedCheckpoint(UserError):
    """A file is missing, or is not what was written."""


class Checkpoint:
    """Opening one checks its state. `verify` checks its tensors."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading(STATE):
            self.state: dict[str, Any] = json.loads((path / STATE).read_bytes())
            version = int(self.state["format_version"])
        check_version(path, version, FORMAT_VERSION)
        with self._reading(SUMS):
            self._sums = parse_sums((path / SUMS).read_text("ascii"))
        self._check(STATE)
        self.step: int = self.state["step"]
        self.parts = [part for part in PARTS if self._files([part])]

    @property
    def config(self) -> Config:
        return saved_config(self.state["config"])

    @property
    def data(self) -> dict[str, Any]:
        """The cache's `codec` and `text_encoder` specs, its `fps` and its `buckets`."""
        return self.state["data"]

    @property
    def run_dir(self) -> Path:
        return self.path.absolute().parent.parent

    @property
    def origin(self) -> str | None:
        """As `origin_of_row` gives it for this step. Format 1 has it only in the run's metrics."""
        return self.state.get("origin") or origin_of_step(self.run_dir / METRICS, self.step)

    @property
    def has_trained_weights(self) -> bool:
        config = self.config
        inferred = self.step > config.frozen_steps or config.checkpoint.start_from is not None
        return self.state.get("weights_trained", inferred)

    def verify(self, parts: Collection[str] = PARTS, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the parts' files."""
        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(self._check, self._files(parts)[rank::ranks]))
        for part in parts:
            for path in (self.path / part).glob("*.safetensors"):
                if (name := f"{part}/{path.name}") not in self._sums:
                    raise self._damaged(f"{name} is not listed in {SUMS}")

    def checksums(self, *parts: str) -> list[str]:
        return [self._sums[name] for name in self._files(parts)]

    def layout(self, part: str) -> dict[str, Tensor]:
        """The part's whole tensors on the meta device. Empty if the run had no such part."""
        if part not in self.parts:
            return {}
        stored: dict[str, Any] = self._reader(part).read_metadata().state_dict_metadata
        return {
            name: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            for name, entry in stored.items()
        }

    def read(self, part: str, layout: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """The part's whole tensors on the CPU, or only those that `layout` names, in its types."""
        layout = self.layout(part) if layout is None else layout
        tensors = {name: torch.empty_like(x, device="cpu") for name, x in layout.items()}
        if tensors:
            self.load(part, tensors)
        return tensors

    def load(self, part: str, targets: Mapping[str, Tensor]) -> None:
        """Fill these tensors, however they are sharded. A rank reads only what it holds."""
        detached = {name: x.detach() for name, x in targets.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*single process")
            dcp.load(detached, storage_reader=self._reader(part), no_dist=True)

    def projections(self) -> Tensor:
        """Of the predictors, as selection uses them."""
        tensors = self.read("predictors")
        return projections(tensors["weights"], tensors["gain"])

    def fixed_update(self) -> LoraUpdate:
        """The untrained part of a LoRA that the run started from. Most runs have none."""
        return LoraUpdate.from_tensors(self.read("fixed"))

    def _reader(self, part: str) -> dcp.HuggingFaceStorageReader:
        # Absolute, or a folder such as "a://b" would be taken for an address.
        return dcp.HuggingFaceStorageReader(str(self.path.absolute() / part))

    def _files(self, parts: Collection[str]) -> list[str]:
        return [name for name in self._sums if name.partition("/")[0] in parts]

    def _check(self, name: str) -> None:
        with self._reading(name):
            valid = sha256(self.path / name) == self._sums[name]
        if not valid:
            raise self._damaged(f"{name} does not match its checksum")

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise UserError(f"{self.path / name} may not be read. Check its owner.") from error
        except OSError as error:
            raise self._damaged(f"{name} cannot be read ({error.strerror})") from error
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise self._damaged(f"{name} is garbled") from error

    def _damaged(self, how: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"The checkpoint {self.path} is damaged: {how}.")


def open_checkpoint(
    path: Path, parts: Collection[str] = PARTS, peers: Peers = ALONE, holds: ExitStack | None = None
) -> Checkpoint:
    """The checkpoint at `path`, or the newest valid one if that is a run's folder.

    parts: those that must be valid. peers: ranks that all make this call, and share the checking.
    holds: keeps a live run from deleting the checkpoint until it is closed.
    """

    def verified(folder: Path) -> Checkpoint:
        if holds is not None and peers.rank == 0:
            # `prune` skips a checkpoint whose checksum file is locked. A missing one shows below.
            with suppress(OSError):
                holds.enter_context(storage.locked(folder / SUMS, shared=True))
        checkpoint = peers.first(lambda: Checkpoint(folder))
        peers.each(lambda: checkpoint.verify(parts, peers.rank, peers.size))
        return checkpoint

    if peers.first(lambda: (path / STATE).exists() or (path / SUMS).exists()):
        return verified(path)
    faults: dict[Path, str] = {}
    # Listed anew each time, since a live run may have replaced the one that just failed.
    while untried := peers.first(lambda: set(list_checkpoints(path)) - faults.keys()):
        try:
            checkpoint = verified(folder := max(untried))
        except DamagedCheckpoint as error:
            faults[folder] = str(error)
            continue
        if peers.rank == 0 and (damaged := [faults[each] for each in faults if each.exists()]):
            logger.warning("%s Using %s instead.", " ".join(damaged), folder)
        return checkpoint
    if not faults:
        raise UserError(f"{path} is neither a checkpoint nor the folder of a run that has one.")
    advice = f"No checkpoint in {path} is valid. Restore one, or set run.dir to a new folder."
    raise DamagedCheckpoint("\n".join([*faults.values(), advice]))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def format_sums(sums: dict[str, str]) -> bytes:
    """As `sha256sum` prints them. The state comes last, so a list that is cut short shows."""
    names = sorted(sums, key=lambda name: (name == STATE, name))
    return "".join(f"{sums[name]}  {name}\n" for name in names).encode()


def parse_sums(text: str) -> dict[str, str]:
    matches = [_SUM_LINE.fullmatch(line) for line in text.splitlines()]
    sums = {match[2]: match[1] for match in matches if match}
    if len(sums) < len(matches) or STATE not in sums:
        raise ValueError("not a list of checksums")
    return sums

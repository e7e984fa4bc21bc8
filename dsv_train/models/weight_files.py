"""A model's weights as safetensors files, laid out as Hugging Face's libraries expect them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dsv_train.errors import UserError

FILE_BYTES = 2 * 2**30
_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int64: "I64"}


class WeightFiles:
    """`<stem>.safetensors`, or the shards that its index lists. Reads a tensor at a time."""

    def __init__(self, folder: Path, stem: str) -> None:
        single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
        if not single.is_file() and not index.is_file():
            raise UserError(
                f"{folder} holds no {single.name}, nor an index of its shards. "
                "Name a folder that save_pretrained wrote, as safetensors."
            )
        paths = [single]
        if index.is_file():
            with _reading(index):
                names = json.loads(index.read_bytes())["weight_map"].values()
                paths = [folder / Path(name).name for name in sorted(set(names))]
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            with _reading(path), safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
                    self._paths[name] = path

    def read(self, name: str, rows: int | None = None) -> Tensor:
        """The whole tensor, or its first rows."""
        path = self._paths[name]
        with _reading(path), safe_open(path, "pt") as file:
            return file.get_tensor(name) if rows is None else file.get_slice(name)[:rows]

    def misfit(self, wanted: Mapping[str, Tensor]) -> str | None:
        return find_misfit(self.shapes, wanted)


def find_misfit(shapes: Mapping[str, Sequence[int]], wanted: Mapping[str, Tensor]) -> str | None:
    """Why saved tensors of these shapes cannot fill the wanted ones, if they cannot."""
    for name, x in wanted.items():
        if name not in shapes:
            return f"it has no {name}"
        if tuple(shapes[name]) != x.shape:
            return f"its {name} is {list(shapes[name])}, not {list(x.shape)}"
    return None


def weight_file_names(folder: Path, stem: str) -> list[str]:
    pattern = re.compile(rf"{stem}(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
    return [path.name for path in folder.iterdir() if pattern.fullmatch(path.name)]


def write_weights(
    folder: Path,
    stem: str,
    sizes: Mapping[str, int],
    fetch: Callable[[list[str]], dict[str, Tensor]],
) -> None:
    """sizes: each tensor's bytes. Only one file's tensors are fetched at a time.

    The folder must hold no weights yet: write to a staged one.
    """
    groups = fill_files(sizes, FILE_BYTES)
    files: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        part = f"-{number:05d}-of-{len(groups):05d}" if len(groups) > 1 else ""
        save_file(fetch(names), folder / f"{stem}{part}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(names, f"{stem}{part}.safetensors")
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def fill_files(sizes: Mapping[str, int], most_bytes: int) -> list[list[str]]:
    """The names of each file's tensors, in their order. A larger tensor gets a file of its own."""
    groups: list[list[str]] = []
    filled = 0
    for name, size in sizes.items():
        if not groups or filled + size > most_bytes:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    return groups


def file_header(layout: Mapping[str, Tensor], metadata: dict[str, str]) -> bytes:
    """The start of a safetensors file, after which these tensors' bytes follow in their order."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, x in layout.items():
        start, end = end, end + x.nbytes
        header[name] = {"dtype": _DTYPES[x.dtype], "shape": x.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is missing or damaged ({error}). Copy or download it again."
        ) from error

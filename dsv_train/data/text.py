"""Captions to embeddings: what every text encoder offers, and the built-in one."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dsv_train.data.codec import Spec


class TextEncoder(Protocol):
    def encode(self, captions: Sequence[str]) -> list[Tensor]:
        """One float32 [L, D] on the CPU for each caption, without padding. L is at least 1."""


class HashedWords:
    """Needs no weights: a fixed random vector for each word, plus a sinusoid for its place."""

    DIM = 128
    # Chinese and Japanese have no spaces, so each of their characters is a word.
    _WORD = re.compile(r"[^\W\u3040-\u30ff\u3400-\u9fff]+|\S")

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        angles = np.outer(np.arange(tokens), np.geomspace(1, 1e-3, self.DIM // 2))
        self._places = np.concatenate([np.sin(angles), np.cos(angles)], axis=1) / 2

    @classmethod
    def spec(cls, tokens: int) -> Spec:
        return {"kind": "words", "id": f"words-1-{tokens}", "dim": cls.DIM, "tokens": tokens}

    def encode(self, captions: Sequence[str]) -> list[Tensor]:
        return [self._encode(caption) for caption in captions]

    def _encode(self, caption: str) -> Tensor:
        words = self._WORD.findall(unicodedata.normalize("NFKC", caption).casefold())
        words = [*words[: self.tokens - 1], ""]  # The end mark gives an empty caption a token.
        noise = b"".join(
            hashlib.shake_128(word.encode("utf-8", "surrogatepass")).digest(self.DIM)
            for word in words
        )
        signs = np.where(np.frombuffer(noise, np.uint8) < 128, -1.0, 1.0).reshape(-1, self.DIM)
        return torch.from_numpy(signs + self._places[: len(words)]).float()


def load_text_encoder(spec: Spec, device: torch.device) -> TextEncoder:
    return HashedWords(spec["tokens"])

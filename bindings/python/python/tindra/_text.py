"""Embedding, reranking and generating text, from Hugging Face folders."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import NoSuchFile


def locate(source: str | os.PathLike[str]) -> tuple[Path, Path | None]:
    """The folder, and the model's file if the source names one."""
    if isinstance(source, str) and source.startswith("hf:"):
        return _native.download(source.removeprefix("hf:"))
    if not Path(source).exists():
        raise NoSuchFile(f"{os.fspath(source)!r} does not exist")
    return Path(source), None


def several(texts: Sequence[str]) -> Sequence[str]:
    if isinstance(texts, str):
        raise TypeError("give the texts as a list, even if there is only one")
    return texts


class Embedder:
    """Give `pooling`, such as "mean" or "cls", if the folder does not say how to pool."""

    def __init__(
        self, source: str | os.PathLike[str], *, pooling: str | None = None, threads: int = 0
    ) -> None:
        self._model = _native.TextModel(*locate(source), pooling, threads)

    def embed(
        self,
        texts: Sequence[str],
        *,
        prompt_name: str | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> NDArray[np.float32]:
        """A row for each text."""
        return self._model.embed(several(texts), prompt_name, priority, timeout)


class Reranker:
    """A cross-encoder."""

    def __init__(self, source: str | os.PathLike[str], *, threads: int = 0) -> None:
        self._model = _native.TextModel(*locate(source), None, threads)

    def score(
        self, query: str, texts: Sequence[str], *, priority: int = 0, timeout: float | None = None
    ) -> NDArray[np.float32]:
        """How well each text answers the query."""
        return self._model.score(query, several(texts), priority, timeout)


class Generator:
    """A language model. Concurrent generations share each step."""

    def __init__(self, source: str | os.PathLike[str], *, threads: int = 0) -> None:
        folder, file = locate(source)
        self._generator = _native.Generator(file or folder, threads)

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, str]],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        json_schema: Mapping[str, Any] | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Iterator[str]:
        """Streams the pieces of an answer. Closing or dropping the iterator cancels it.

        A string is continued as it is. Messages, each with a "role" and a "content", go through the
        chat template.
        """
        sampling = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "seed": seed,
            "stop": [stop] if isinstance(stop, str) else stop,
            "json_schema": None if json_schema is None else json.dumps(json_schema),
        }
        turns = prompt if isinstance(prompt, str) else [(m["role"], m["content"]) for m in prompt]
        generation = self._generator.generate(turns, sampling, priority, timeout)
        return (piece for piece in iter(generation.next, None) if piece)

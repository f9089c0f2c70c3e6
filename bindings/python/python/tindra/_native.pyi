import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

_Path = str | os.PathLike[str]
_Port = tuple[str, str, list[int | str | None]]

VERSION: str

@final
class State:
    """Values that pass from run to run. `links` maps each output to the input that it feeds."""

    def __new__(cls, links: dict[str, str]) -> State: ...
    def copy(self) -> State:
        """A cheap snapshot, to go back to."""

@final
class Request:
    def poll(self, wake: Callable[[], object]) -> list[Any] | None: ...
    def cancel(self) -> None: ...

@final
class Model:
    def __new__(cls, source: str | bytes, threads: int, is_batched: bool) -> Model: ...
    def inputs(self) -> list[_Port]: ...
    def outputs(self) -> list[_Port]: ...
    def metadata(self) -> dict[str, Any]: ...
    def run(
        self,
        names: Sequence[str],
        feeds: dict[str, Any],
        priority: int,
        timeout: float | None,
        state: State | None,
        check: Callable[[], None] | None,
    ) -> list[Any]: ...
    def submit(
        self,
        names: Sequence[str],
        feeds: dict[str, Any],
        priority: int,
        timeout: float | None,
        state: State | None,
    ) -> Request: ...

@final
class TextModel:
    def __new__(
        cls, folder: _Path, file: _Path | None, pooling: str | None, threads: int
    ) -> TextModel: ...
    def embed(
        self, texts: Sequence[str], prompt_name: str | None, priority: int, timeout: float | None
    ) -> NDArray[np.float32]: ...
    def score(
        self, query: str, texts: Sequence[str], priority: int, timeout: float | None
    ) -> NDArray[np.float32]: ...

@final
class Generation:
    def next(self) -> str | None: ...

@final
class Generator:
    def __new__(cls, path: _Path, threads: int) -> Generator: ...
    def generate(
        self,
        prompt: str | list[tuple[str, str]],
        sampling: dict[str, Any],
        priority: int,
        timeout: float | None,
    ) -> Generation: ...

def download(name: str) -> tuple[Path, Path]: ...
def is_hint(key: str) -> bool: ...
def main(arguments: list[str]) -> int: ...
def quantize(
    model: _Path, samples: Sequence[dict[str, Any]], out: _Path, *, max_error: float | None = None
) -> dict[str, float]:
    """Writes the model in int8, calibrated on the samples, and gives each output's error."""

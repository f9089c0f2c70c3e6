"""`InferenceSession`, and what describes its model."""

import asyncio
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from . import _native
from ._errors import Unsupported
from ._options import RunOptions, SessionOptions
from ._providers import CPU, Providers, warn_of_others

HINT_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. An axis whose size varies has a name, or `None`."""

    name: str
    type: str
    shape: list[int | str | None] = field(hash=False)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def names_of(output_names: Iterable[str] | None) -> Sequence[str]:
    if isinstance(output_names, str):
        raise TypeError(f"give the outputs as a list, such as [{output_names!r}]")
    return () if output_names is None else tuple(output_names)


class InferenceSession:
    """A compiled model, which any number of threads can run at once.

    With `batching`, concurrent runs are joined if their rows provably do not affect each other.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any] | None] | None = None,
        *,
        batching: bool = False,
        **others: object,
    ) -> None:
        self._options = sess_options or SessionOptions()
        for setting in ("enable_profiling", "optimized_model_filepath"):
            if getattr(self._options, setting):
                raise Unsupported(f"Tindra does not support the setting {setting!r}")
        warn_of_others(providers)
        # onnxruntime ignores keywords that it does not know, so misspelt ones are in use.
        for keyword in sorted(others.keys() - HINT_KEYWORDS):
            warnings.warn(f"InferenceSession ignores {keyword!r}", stacklevel=2)

        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        # optimum reads this.
        self._model_path = source if isinstance(source, str) else None
        threads = max(self._options.intra_op_num_threads, 0)
        self._model = _native.Model(source, threads, batching)

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
        *,
        priority: int = 0,
        timeout: float | None = None,
        state: _native.State | None = None,
    ) -> list[Any]:
        """Gives the named outputs, or if none is named, all that `state` does not link.

        A higher `priority` is more urgent. `timeout` is in seconds, and covers waiting and running.
        """
        check = None
        if run_options is not None:
            check = run_options._check
            check()
        feeds = input_feed if isinstance(input_feed, dict) else dict(input_feed)
        names = names_of(output_names)
        return self._model.run(names, feeds, priority, timeout, state, check)

    async def arun(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        *,
        priority: int = 0,
        timeout: float | None = None,
        state: _native.State | None = None,
    ) -> list[Any]:
        """As `run`, for asyncio. Cancelling the task cancels the run."""
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()
        names = names_of(output_names)
        request = self._model.submit(names, dict(input_feed), priority, timeout, state)
        try:
            while (outputs := request.poll(lambda: loop.call_soon_threadsafe(woken.set))) is None:
                await woken.wait()
                woken.clear()
            return outputs
        finally:
            request.cancel()

    def get_inputs(self) -> list[NodeArg]:
        return self._describe(self._model.inputs())

    def get_outputs(self) -> list[NodeArg]:
        return self._describe(self._model.outputs())

    def _describe(self, ports: list[tuple[str, str, list[int | str | None]]]) -> list[NodeArg]:
        # Where the file gives an input's axis no name, Tindra makes one up.
        inputs = self._model.inputs()
        made_up = {f"{name}[{axis}]" for name, _, shape in inputs for axis in range(len(shape))}
        return [
            NodeArg(name, kind, [None if size in made_up else size for size in shape])
            for name, kind, shape in ports
        ]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**self._model.metadata())

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any] | None] | None = None,
    ) -> None:
        warn_of_others(providers)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    enable_fallback = disable_fallback

    def io_binding(self) -> NoReturn:
        raise Unsupported("Tindra does not support I/O binding; use `run`")

"""Tindra as an ONNX backend, for `onnx.backend.test.BackendTest`. It needs the `onnx` package."""

import os
from collections.abc import Mapping
from typing import Any

import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from ._errors import InvalidArgument, Unsupported
from ._session import InferenceSession

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Representation(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._outputs = namedtupledict("Outputs", [port.name for port in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs by name, or in the model's order. A lone one needs no list."""
        if not isinstance(inputs, Mapping):
            names = [port.name for port in self._session.get_inputs()]
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise InvalidArgument(f"the model takes {names}, but got {len(values)} inputs")
            inputs = dict(zip(names, values, strict=True))
        return self._outputs(*self._session.run(None, inputs))


class _Backend(Backend):
    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto | str | bytes | os.PathLike[str],
        device: str = "CPU",
        **kwargs: Any,
    ) -> _Representation:
        if not cls.supports_device(device):
            raise Unsupported(f"Tindra has no device {device!r}")
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return _Representation(InferenceSession(source))

    @classmethod
    def run_node(cls, node: onnx.NodeProto, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported("Tindra runs whole models; use `run_model`")

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"


is_compatible = _Backend.is_compatible
prepare = _Backend.prepare
run_model = _Backend.run_model
run_node = _Backend.run_node
supports_device = _Backend.supports_device

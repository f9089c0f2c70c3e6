"""Runs ONNX models, fast. `InferenceSession` has onnxruntime's API, and `replace_onnxruntime` gives
it to other packages."""

from ._errors import (
    Error,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    Unsupported,
)
from ._native import VERSION as __version__
from ._native import State, quantize
from ._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from ._providers import (
    disable_telemetry_events,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from ._replace import replace_onnxruntime
from ._session import InferenceSession, ModelMetadata, NodeArg
from ._text import Embedder, Generator, Reranker

__all__ = [
    "Embedder",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "Generator",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "Reranker",
    "RunOptions",
    "SessionOptions",
    "State",
    "Unsupported",
    "__version__",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "quantize",
    "replace_onnxruntime",
    "set_default_logger_severity",
]

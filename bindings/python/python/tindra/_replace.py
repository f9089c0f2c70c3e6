"""Stands in for the `onnxruntime` package."""

import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from . import _errors, _providers, _quantization
from ._errors import Fail, Unsupported

# The release whose API this follows. Some packages refuse an old one.
API_VERSION = "1.23.0"
SHARED_NAMES = (
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
)


class IOBinding:
    """optimum makes one for every session, but uses it only on a GPU."""

    def __init__(self, session: object) -> None:
        pass

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise Unsupported("Tindra does not support I/O binding; use `run`")

    bind_input = bind_cpu_input = bind_ortvalue_input = _refuse
    bind_output = bind_ortvalue_output = _refuse


class Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {API_VERSION}\n"
        return metadata if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class DistributionFinder(importlib.metadata.DistributionFinder):
    """Answers packages that ask `importlib.metadata` whether onnxruntime is installed."""

    def find_spec(self, *arguments: object, **keywords: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> list[Distribution]:
        return [Distribution()] if getattr(context, "name", None) == "onnxruntime" else []


class TypeHelper:
    """optimum converts its inputs with this."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return importlib.import_module("numpy").dtype(element_name(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(importlib.import_module("torch"), element_name(ort_type))


def element_name(ort_type: str) -> str:
    name = ort_type.removeprefix("tensor(").removesuffix(")")
    return {"float": "float32", "double": "float64"}.get(name, name)


def replace_onnxruntime() -> None:
    """Makes later imports of `onnxruntime` get Tindra. Call it before importing what uses that."""
    present = sys.modules.get("onnxruntime")
    if getattr(present, "_is_tindra", False):
        return
    if present is not None:
        raise Fail("onnxruntime has been imported already; call replace_onnxruntime() earlier")

    shared = {name: getattr(sys.modules["tindra"], name) for name in SHARED_NAMES}
    shared |= {"get_all_providers": _providers.get_available_providers}
    shared |= dict.fromkeys(["preload_dlls", "set_default_logger_verbosity"], _providers.ignore)
    errors = {error.__name__: error for error in _errors.Error.__subclasses__()}
    errors |= {"NotImplemented": Unsupported, "RuntimeException": Fail, "EPFail": Fail}
    register("onnxruntime", **shared, IOBinding=IOBinding, __version__=API_VERSION, _is_tindra=True)
    register("onnxruntime.capi")
    register("onnxruntime.capi.onnxruntime_pybind11_state", **shared, **errors)
    register("onnxruntime.capi.onnxruntime_inference_collection", **shared, IOBinding=IOBinding)
    register("onnxruntime.quantization", **_quantization.MEMBERS)
    register("onnxruntime.quantization.shape_inference", quant_pre_process=_quantization.refuse)
    register("onnxruntime.transformers")
    register("onnxruntime.transformers.io_binding_helper", TypeHelper=TypeHelper)
    sys.meta_path.insert(0, DistributionFinder())


def register(name: str, **members: object) -> None:
    # A package without folders, so that no part of a real onnxruntime is found under it.
    spec = importlib.machinery.ModuleSpec(name, loader=None, is_package=True)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(members)
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)

"""Quantizes a model with ONNX Runtime or with Tindra, and runs the result with exact arithmetic."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from samples import Feeds

PER_CHANNEL_OPSET = 13
TINDRA = os.environ.get("TINDRA", str(Path(__file__).parents[2] / "target/release/tindra"))


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: list[Feeds]) -> None:
        self.rest = iter(samples)

    def get_next(self) -> Feeds | None:
        return next(self.rest, None)


def with_onnxruntime(model: Path, samples: list[Feeds], out: Path, **settings: Any) -> None:
    """Its static quantizer, per channel, after the pre-processing that it recommends."""
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        proto = onnx.load(model)
        if (
            next(opset.version for opset in proto.opset_import if not opset.domain)
            < PER_CHANNEL_OPSET
        ):
            proto = onnx.version_converter.convert_version(proto, PER_CHANNEL_OPSET)
        quantization.quant_pre_process(proto, prepared, auto_merge=True)
        quantization.quantize_static(prepared, out, Reader(samples), per_channel=True, **settings)


def with_tindra(model: Path, samples: list[Feeds], out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number, sample in enumerate(samples):
            np.savez(Path(folder, f"{number:03}.npz"), allow_pickle=False, **sample)
        command = [TINDRA, "quantize", str(model), "--calibration", folder, "--out", str(out)]
        subprocess.run(command, check=True, stdout=sys.stderr)


def exact_session(model: Path) -> Any:
    """Runs the graph as written. ONNX Runtime's fused int8 kernels can saturate on processors
    without VNNI."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options)

#!/usr/bin/env python3
"""Compares the accuracy of `tindra quantize` with that of ONNX Runtime's static quantizer, and
prints a table.

    accuracy.py ZOO [NAME ...]

Both are calibrated on the same samples and scored on others, and ONNX Runtime runs both files with
exact arithmetic. ZOO is what build.py wrote. The environment's TINDRA names the program, if it is
not target/release/tindra."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import samples
from onnxruntime.quantization import CalibrationMethod
from quantizers import exact_session, with_onnxruntime, with_tindra
from samples import Feeds
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

Quantize = Callable[[Path, list[Feeds], Path], None]

MODELS = {"resnet18": samples.images, "resnet50": samples.images, "minilm": samples.paragraphs}
QUANTIZERS: dict[str, Quantize] = {
    "Tindra": with_tindra,
    "ORT min-max": with_onnxruntime,
    "ORT entropy": partial(with_onnxruntime, calibrate_method=CalibrationMethod.Entropy),
    "ORT percentile": partial(with_onnxruntime, calibrate_method=CalibrationMethod.Percentile),
    # By default it quantizes attention masks too, which ruins a transformer.
    "ORT, only layers": partial(with_onnxruntime, op_types_to_quantize=["Conv", "Gemm", "MatMul"]),
}


def outputs(model: Path, inputs: list[Feeds]) -> np.ndarray:
    """The first output for all the inputs, as one vector."""
    session = exact_session(model)
    return np.concatenate([session.run(None, feeds)[0].ravel() for feeds in inputs]).astype(
        np.float64
    )


def row(name: str, model: Path, out: Path) -> str:
    calibration, scoring = MODELS[name]("calibration"), MODELS[name]("scoring")
    expected = outputs(model, scoring)
    cells = []
    for quantize in QUANTIZERS.values():
        try:
            quantize(model, calibration, out)
        except ValueError as error:  # ONNX Runtime's histograms cannot hold a mask's range.
            print(error, file=sys.stderr)
            cells.append("fails")
            continue
        onnx.checker.check_model(out, full_check=True)
        cells.append(
            f"{np.linalg.norm(outputs(out, scoring) - expected) / np.linalg.norm(expected):.4f}"
        )
    return f"| {name} | {' | '.join(cells)} |"


def digits(out: Path) -> str:
    """The example model, on the digits that examples/digits/train.py holds out."""
    model, data = Path(__file__).parents[2] / "examples/digits/digits.onnx", load_digits()
    pixels = (data.images[:, None] / 16).astype(np.float32)
    seen, held_out, _, answers = train_test_split(
        pixels, data.target, test_size=0.2, random_state=0, stratify=data.target
    )
    with_tindra(model, [{"image": image[None]} for image in seen[: samples.COUNT]], out)
    onnx.checker.check_model(out, full_check=True)
    before, after = (
        int((outputs(path, [{"image": held_out}]) == answers).sum()) for path in (model, out)
    )
    return f"Of {len(answers)} held-out digits, {before} are right in float and {after} in int8."


def main() -> None:
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(MODELS):
        sys.exit(f"{__doc__}\nNames: {' '.join(MODELS)}")
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "int8.onnx")
        rows = [
            row(name, Path(sys.argv[1], name, "model.onnx"), out) for name in sys.argv[2:] or MODELS
        ]
        print(
            f"| Model | {' | '.join(QUANTIZERS)} |",
            "|---" * (1 + len(QUANTIZERS)) + "|",
            *rows,
            sep="\n",
        )
        print(f"\n{digits(out)}")


if __name__ == "__main__":
    main()

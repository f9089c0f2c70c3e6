"""Writes the small cases under `cases/`, with the outputs that ONNX Runtime gives.

They hold what ONNX's own operator cases do not: the files of ONNX Runtime's optimiser and
quantizers, old opsets, and shapes that change between runs. Needs `onnx`, `onnxruntime` and
`numpy`, and an x86 processor without AVX-512, on which blocks have 8 channels.
Usage: `python make_cases.py`."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper, parser
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer

HERE = Path(__file__).parent
RANDOM = np.random.default_rng(0)
Feed = dict[str, Any]


def noise(*shape: int) -> Any:
    return RANDOM.standard_normal(shape).astype(np.float32)


def session(model: onnx.ModelProto, optimized: Path | None = None, level: str = "EXTENDED") -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if optimized:
        levels = ort.GraphOptimizationLevel
        options.graph_optimization_level = getattr(levels, f"ORT_ENABLE_{level}")
        options.optimized_model_filepath = str(optimized)
    return ort.InferenceSession(model.SerializeToString(), options)


def write(
    name: str,
    model: onnx.ModelProto,
    feeds: list[Feed],
    atol: float = 2e-5,
    equivalent: onnx.ModelProto | None = None,
) -> None:
    """The outputs are those of `equivalent`, if there is one."""
    folder = HERE / "cases" / name
    folder.mkdir(parents=True)
    del model.graph.value_info[:]
    onnx.save(model, folder / "model.onnx")
    (folder / "data.json").write_text(json.dumps({"rtol": 1e-3, "atol": atol}) + "\n")
    # ONNX Runtime lacks the newest opsets, so there ONNX's own reference decides.
    is_newest = any(opset.version > 27 for opset in model.opset_import)
    running = ReferenceEvaluator(model) if is_newest else session(equivalent or model)
    defaults = {initializer.name for initializer in model.graph.initializer}
    for number, feed in enumerate(feeds):
        data = folder / f"test_data_set_{number}"
        data.mkdir()
        given = {
            port.name: feed[port.name] for port in model.graph.input if port.name not in defaults
        }
        results = dict(
            zip((port.name for port in model.graph.output), running.run(None, given), strict=True)
        )
        for kind, values in (("input", given), ("output", results)):
            for index, (key, value) in enumerate(values.items()):
                onnx.save_tensor(numpy_helper.from_array(value, key), data / f"{kind}_{index}.pb")
    print(name, sorted({node.op_type for node in model.graph.node if node.domain}))


def random_weights(kind: int, shape: list[int]) -> Any:
    if kind == TensorProto.FLOAT:
        return noise(*shape) / 2
    # ONNX Runtime's products of bytes saturate on AVX2, unless the signed ones have only 7 bits.
    ranges: dict[int, tuple[int, int]] = {
        TensorProto.UINT8: (0, 256),
        TensorProto.INT4: (-8, 8),
        TensorProto.UINT4: (0, 16),
    }
    low, high = ranges.get(kind, (-64, 64))
    return RANDOM.integers(low, high, shape).astype(helper.tensor_dtype_to_np_dtype(kind))


def source(name: str) -> onnx.ModelProto:
    """A graph in ONNX's text form. Its inputs named `w_...` become random weights."""
    model = parser.parse_model((HERE / "graphs" / f"{name}.txt").read_text())
    for port in [port for port in model.graph.input if port.name.startswith("w_")]:
        shape = [dim.dim_value for dim in port.type.tensor_type.shape.dim]
        weights = random_weights(port.type.tensor_type.elem_type, shape)
        model.graph.initializer.append(numpy_helper.from_array(weights, port.name))
        model.graph.input.remove(port)
    return model


def feed(model: onnx.ModelProto, **sizes: int) -> Feed:
    """Random floats, small integers, any bytes for `pixels`, and for a `mask` ones with zeros at
    the end of the last row."""
    values: Feed = {}
    for port in model.graph.input:
        kind = port.type.tensor_type
        shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in kind.shape.dim]
        value = (
            noise(*shape) if kind.elem_type == TensorProto.FLOAT else RANDOM.integers(0, 2, shape)
        )
        if port.name == "pixels":
            value = RANDOM.integers(0, 256, shape)
        if port.name == "mask":
            value = np.ones(shape)
            value[-1, -2:] = 0
        values[port.name] = np.asarray(value, helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return values


def feeds(model: onnx.ModelProto) -> list[Feed]:
    return [feed(model, n=2, s=5), feed(model, n=1, s=8)]


def gathered(model: onnx.ModelProto) -> onnx.ModelProto:
    """Joins the values named `y_...` into one output, which keeps the files few."""
    names = [name for node in model.graph.node for name in node.output if name.startswith("y_")]
    parts = []
    for name in names:
        for prefix, measure in (("values", "Identity"), ("sizes", "Shape")):
            part = f"{prefix}_{name}"
            model.graph.node.extend(
                [
                    helper.make_node(measure, [name], [f"{part}_0"]),
                    helper.make_node("Cast", [f"{part}_0"], [f"{part}_1"], to=TensorProto.FLOAT),
                    helper.make_node("Flatten", [f"{part}_1"], [part], axis=0),
                ]
            )
            parts.append(part)
    model.graph.node.append(helper.make_node("Concat", parts, ["all"], axis=1))
    return model


class Samples(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, samples: list[Feed]) -> None:
        self.samples: Iterator[Feed] = iter(samples)

    def get_next(self) -> Feed | None:
        return next(self.samples, None)


def through_tools(scratch: Path) -> None:
    before, after = scratch / "before.onnx", scratch / "after.onnx"

    def extended(model: onnx.ModelProto) -> onnx.ModelProto:
        session(model, after)
        return onnx.load(after)

    def dynamic(model: onnx.ModelProto) -> onnx.ModelProto:
        onnx.save(model, before)
        quantization.quantize_dynamic(
            before, after, reduce_range=True, extra_options={"DefaultTensorType": TensorProto.FLOAT}
        )
        return onnx.load(after)

    def fused(multi_head: bool) -> onnx.ModelProto:
        options = optimizer.FusionOptions("bert")
        options.use_multi_head_attention = multi_head
        onnx.save(encoder, before)
        found = optimizer.optimize_model(str(before), "bert", 2, 8, options, opt_level=0)
        found.topological_sort()
        found.model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        model: onnx.ModelProto = found.model
        return model

    encoder = source("encoder")
    write("encoder_fused", fused(False), feeds(encoder))
    write("encoder_multi_head", fused(True), feeds(encoder))
    write("encoder_extended", extended(encoder), feeds(encoder))
    write("encoder_dynamic_int8", extended(dynamic(encoder)), feeds(encoder), 1e-4)
    write("encoder_fused_int8", dynamic(fused(False)), feeds(encoder), 1e-4)
    for name, is_symmetric in (("encoder_4_bit_symmetric", True), ("encoder_4_bit", False)):
        quantizer = MatMulNBitsQuantizer(
            source("encoder"), block_size=16, is_symmetric=is_symmetric
        )
        quantizer.process()
        write(name, quantizer.model.model, feeds(encoder))

    image = source("image")
    write("image_extended", extended(image), feeds(image))
    write("image_dynamic_int8", dynamic(image), feeds(image), 1e-4)
    onnx.save(image, before)
    for name, form in (
        ("operators", quantization.QuantFormat.QOperator),
        ("qdq", quantization.QuantFormat.QDQ),
    ):
        quantization.quantize_static(
            before,
            after,
            Samples(feeds(image)),
            form,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        write(f"image_int8_{name}", onnx.load(after), feeds(image))


def with_channels_first(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same model, with each node of another domain as its usual self between transposes."""
    nodes = []
    for node in model.graph.node:
        if not node.domain:
            nodes.append(node)
            continue
        usual = onnx.NodeProto()
        usual.CopyFrom(node)
        usual.op_type = node.op_type.removeprefix("Nhwc")
        usual.domain = node.domain if usual.op_type == "FusedConv" else ""
        usual.input[:] = ["x_first" if name == "x" else name for name in node.input]
        usual.output[0] += "_first"
        last = helper.make_node("Transpose", usual.output, node.output, perm=[0, 2, 3, 1])
        nodes += [usual, last]
    first = helper.make_node("Transpose", ["x"], ["x_first"], perm=[0, 3, 1, 2])
    result = onnx.ModelProto()
    result.CopyFrom(model)
    del result.graph.node[:]
    result.graph.node.extend([first, *nodes])
    return result


def with_clean_caches(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same model with zeros for the values `nan` and `infinity`. They fill unused rows of
    caches, some of which ONNX Runtime reads."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for node in result.graph.node:
        if node.op_type == "Div" and node.output[0] in ("nan", "infinity"):
            node.op_type = "Mul"
    return result


def other_layouts(scratch: Path) -> None:
    after = scratch / "after.onnx"
    for name, model in (
        ("image_blocked", gathered(source("blocked"))),
        ("image_int8_channels_last", onnx.load(HERE / "cases/image_int8_operators/model.onnx")),
    ):
        session(model, after, "ALL")
        write(name, onnx.load(after), feeds(model), 1e-4)
    model = gathered(source("channels_last"))
    write("channels_last", model, feeds(model), equivalent=with_channels_first(model))


def quantized_recurrence(scratch: Path) -> None:
    before, after = scratch / "before.onnx", scratch / "after.onnx"
    model = gathered(source("recurrent"))
    onnx.save(model, before)
    quantization.quantize_dynamic(before, after, op_types_to_quantize=["LSTM"], reduce_range=True)
    quantizer = MatMulNBitsQuantizer(
        onnx.load(after), block_size=16, op_types_to_quantize=("Gather",)
    )
    quantizer.process()
    write("recurrent_int8", quantizer.model.model, feeds(model), 1e-4)


def main() -> None:
    shutil.rmtree(HERE / "cases", ignore_errors=True)
    for name in ("opset_7", "opset_10", "opset_22", "opset_29", "control", "contrib"):
        model = gathered(source(name))
        write(name, model, feeds(model))
    with tempfile.TemporaryDirectory() as scratch:
        through_tools(Path(scratch))
        other_layouts(Path(scratch))
        quantized_recurrence(Path(scratch))
    for name in ("opset_8", "edges", "contrib_caches", "contrib_floats", "contrib_integers"):
        model = gathered(source(name))
        write(name, model, feeds(model), 1e-4, with_clean_caches(model))
    model = gathered(source("language"))
    write("language", model, feeds(model), 1e-4)


if __name__ == "__main__":
    main()

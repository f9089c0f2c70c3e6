#!/usr/bin/env python3
"""Builds a small model for each operator, at a size that real models use.

    sweep.py OUT [NAME ...]

The layout is that of build.py, so `tindra check` and race.py take the cases. A name is an operator,
with a suffix where it has several cases.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np  # noqa: E402
import onnx  # noqa: E402
import onnxruntime  # noqa: E402

RANDOM = np.random.default_rng(17)
OPSET = 23
# ONNX Runtime lacks the newer versions of these.
OLDER_OPSETS = {"RoiAlign": 21}

IMAGE = (1, 64, 112, 112)
TOKENS = (1, 512, 1024)


class Fed:
    """An input of the model, with random elements. Any other operand is a constant."""

    def __init__(self, *shape: int, low: float = -2, high: float = 2, dtype: Any = np.float32):
        self.shape, self.low, self.high, self.dtype = shape, low, high, dtype

    def draw(self) -> np.ndarray:
        numbers = RANDOM.uniform(self.low, self.high, self.shape)
        if self.dtype is bool:
            return np.asarray(numbers > 0)
        is_integer = np.issubdtype(self.dtype, np.integer)
        return np.asarray(np.floor(numbers) if is_integer else numbers, self.dtype)


class Boxes(Fed):
    """Corners of boxes within an image of this side."""

    def __init__(self, *shape: int, side: float):
        super().__init__(*shape, 2, low=0, high=side * 0.7)

    def draw(self) -> np.ndarray:
        corners = super().draw()
        return np.concatenate([corners, corners + super().draw() * 0.4 + 1], -1)


class Weights(Fed):
    """A constant with random elements."""

    def __init__(self, *shape: int, dtype: Any = np.float32):
        low, high = (-60, 60) if np.issubdtype(dtype, np.integer) else (-0.1, 0.1)
        super().__init__(*shape, low=low, high=high, dtype=dtype)


def indices(*shape: int, below: int) -> Fed:
    return Fed(*shape, low=0, high=below, dtype=np.int64)


def f32(*numbers: float) -> np.ndarray:
    return np.array(numbers, np.float32)


# For each name: the operands, the attributes, and the number of outputs.
CASES: dict[str, tuple[tuple[Any, ...], dict[str, Any], int]] = {}


def case(names: str, *operands: Any, outputs: int = 1, **attributes: Any) -> None:
    for name in names.split():
        CASES[name] = (operands, attributes, outputs)


def elementwise() -> None:
    x = Fed(*TOKENS)
    positive = Fed(*TOKENS, low=1.1, high=9)
    truth = Fed(*TOKENS, dtype=bool)
    integers = Fed(*TOKENS, low=1, high=900, dtype=np.int64)
    doubles = Fed(*TOKENS, dtype=np.float64)
    case("Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish", x)
    case("IsInf IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh", x)
    case("Softplus Softsign Tanh ThresholdedRelu", x)
    case("Acosh Log Reciprocal Sqrt", positive)
    case("Acos Asin Atanh Tan", Fed(*TOKENS, low=-0.99, high=0.99))
    case("Add Sub Mul Max Min Sum Mean Equal Greater GreaterOrEqual Less LessOrEqual", x, x)
    case("Div Pow", positive, positive)
    case("Pow-cube", x, f32(3))
    case("Mod", x, positive, fmod=1)
    case("Clip", x, np.float32(-1), np.float32(1))
    case("PRelu", Fed(*IMAGE), Weights(64, 1, 1))
    case("And Or Xor", truth, truth)
    case("Not", truth)
    case("Where", truth, x, x)
    case("Add-i64 Div-i64 Mod-i64 Equal-i64 BitwiseAnd BitwiseOr BitwiseXor", integers, integers)
    case("BitwiseNot", integers)
    case("BitShift", Fed(*TOKENS, low=0, high=99, dtype=np.uint32), np.uint32(3), direction="LEFT")
    case("Add-f64 Mul-f64", doubles, doubles)
    case("Exp-f64 Sin-f64 Tanh-f64", doubles)
    for name in ("FLOAT16", "DOUBLE", "INT32", "INT64"):
        case(f"Cast-{name.lower()}", x, to=getattr(onnx.TensorProto, name))
    case("QuantizeLinear", x, np.float32(0.02), np.uint8(128))
    case("DequantizeLinear", Fed(*TOKENS, low=-99, high=99, dtype=np.int8), np.float32(0.02))
    case("DynamicQuantizeLinear", x, outputs=3)


def reductions() -> None:
    x = Fed(*TOKENS)
    last = np.array([-1])
    case("ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum", x, last)
    case("ReduceSumSquare", x, last)
    case("ReduceLogSum ReduceProd", Fed(*TOKENS, low=0.9, high=1.1), last)
    case("ReduceSum-columns", x, np.array([1]))
    case("ReduceSum-all", Fed(1 << 22, low=0))
    case("ReduceSum-i64 ReduceMax-i64", indices(*TOKENS, below=99), last)
    case("ReduceSum-f64", Fed(*TOKENS, dtype=np.float64), last)
    case("ArgMax ArgMin Hardmax Softmax LogSoftmax LpNormalization", x, axis=-1)
    case("ArgMax-channels Softmax-channels", Fed(1, 21, 256, 256), axis=1)
    case("Softmax-long", Fed(1, 1 << 21))
    case("CumSum", x, np.array(-1))
    case("CumSum-columns", x, np.array(1))
    case("TopK", Fed(8, 50_000), np.array([50]), outputs=2)
    case("TopK-short", Fed(4096, 64), np.array([8]), outputs=2)
    case("TopK-sort", Fed(200_000), np.array([200_000]), outputs=2)
    case("LayerNormalization", x, Weights(1024), Weights(1024))
    case("RMSNormalization", x, Weights(1024))
    case("InstanceNormalization", Fed(*IMAGE), Weights(64), Weights(64))
    case("GroupNormalization", Fed(*IMAGE), Weights(64), Weights(64), num_groups=8)
    case("BatchNormalization", Fed(*IMAGE), *[Weights(64)] * 3, np.ones(64, np.float32))
    case("MeanVarianceNormalization GlobalAveragePool GlobalMaxPool", Fed(*IMAGE))
    case("LRN", Fed(1, 96, 55, 55), size=5)
    case("SoftmaxCrossEntropyLoss", Fed(512, 1000), indices(512, below=1000))
    case("NegativeLogLikelihoodLoss", Fed(4096, 100), indices(4096, below=100))


def movement() -> None:
    x = Fed(*TOKENS)
    image = Fed(*IMAGE)
    case("Transpose", image, perm=[0, 2, 3, 1])
    case("Transpose-u8", Fed(1, 720, 1280, 3, low=0, high=255, dtype=np.uint8), perm=[0, 3, 1, 2])
    case("Concat", image, image, axis=1)
    case("Split", x, outputs=2, num_outputs=2, axis=-1)
    case("Slice", image, np.array([0, 0]), np.array([112, 112]), np.array([2, 3]), np.array([2, 2]))
    case("Slice-reverse", x, np.array([-1]), np.array([-2000]), np.array([2]), np.array([-1]))
    case("Expand", Fed(1, 1, 1024), np.array(TOKENS))
    case("Tile", Fed(1, 64, 1024), np.array([1, 8, 1]))
    for mode in ("constant", "reflect", "edge"):
        case(f"Pad-{mode}", image, np.array([0, 0, 2, 2, 0, 0, 2, 2]), mode=mode)
    case("CenterCropPad", image, np.array([96, 96]), axes=[2, 3])
    case("DepthToSpace SpaceToDepth", image, blocksize=2)
    case("Trilu", Fed(1024, 1024))
    case("EyeLike", Fed(512, 512))
    case("OneHot", indices(512, below=1000), np.array(1000), f32(0, 1))
    case("ReverseSequence", Fed(256, 8, 256), indices(8, below=256))
    case("Gather", Weights(30_000, 384), indices(1, 512, below=30_000))
    case("Gather-last", x, indices(512, below=1024), axis=-1)
    case("GatherElements", x, indices(1, 300, 1024, below=512), axis=1)
    case("GatherND", Fed(256, 256, 16), indices(30_000, 2, below=256))
    edges = indices(20_000, 32, below=4000)
    case("ScatterElements", Fed(4000, 32), edges, Fed(20_000, 32), reduction="add")
    rows = RANDOM.permutation(8000)[:2000, None]
    case("ScatterND", Fed(8000, 256), rows, Fed(2000, 256))
    case("Col2Im", Fed(1, 32 * 9, 62 * 62), np.array([64, 64]), np.array([3, 3]))
    case("NonZero", Fed(1, 512, 1024, dtype=bool))
    case("Compress", Fed(100_000, 4), Fed(100_000, dtype=bool), axis=0)
    case("Unique", indices(200_000, below=5000), outputs=4)
    case("Unique-distinct", Fed(200_000), outputs=4)


def images() -> None:
    image = Fed(*IMAGE)
    case("MaxPool AveragePool LpPool", image, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    case("MaxPool-wide AveragePool-wide", Fed(1, 256, 40, 40), kernel_shape=[13, 13], pads=[6] * 4)
    case("MaxPool-indices", image, outputs=2, kernel_shape=[2, 2], strides=[2, 2])
    case("AveragePool-audio", Fed(1, 1, 480_000), kernel_shape=[400], strides=[160])
    twice = f32(1, 1, 2, 2)
    for mode in ("nearest", "linear", "cubic"):
        case(f"Resize-{mode}", Fed(1, 64, 56, 56), None, twice, mode=mode)
    photo = Fed(1, 3, 720, 1280)
    case(
        "Resize-antialias", photo, None, None, np.array([1, 3, 224, 224]), mode="cubic", antialias=1
    )
    case("GridSample", Fed(1, 3, 384, 384), Fed(1, 384, 384, 2, low=-1, high=1))
    case("GridSample-features", Fed(1, 64, 64, 64), Fed(1, 64, 64, 2, low=-1.1, high=1.1))
    case("AffineGrid", Fed(1, 2, 3), np.array([1, 3, 384, 384]))
    features = Fed(1, 256, 50, 50)
    first_image = np.zeros(100, np.int64)
    case("RoiAlign", features, Boxes(100, side=50), first_image, output_height=7, output_width=7)
    scores = Fed(1, 80, 3000, low=0, high=1)
    limits = np.array([100]), f32(0.5), f32(0.9)
    case("NonMaxSuppression", Boxes(1, 3000, side=640), scores, *limits)
    small = Fed(1, 64, 56, 56)
    case("Conv", small, Weights(64, 64, 3, 3), pads=[1] * 4)
    case("Conv-computed", small, Fed(64, 64, 3, 3), pads=[1] * 4)
    case("Conv-3d", Fed(1, 16, 16, 32, 32), Weights(32, 16, 3, 3, 3), pads=[1] * 6)
    case("ConvTranspose", small, Weights(64, 32, 4, 4), strides=[2, 2], pads=[1] * 4)
    case("ConvTranspose-computed", small, Fed(64, 32, 3, 3), strides=[2, 2])
    case("DeformConv", small, Weights(64, 64, 3, 3), Fed(1, 18, 56, 56), pads=[1] * 4)
    bytes_in = Fed(1, 64, 56, 56, low=0, high=255, dtype=np.uint8)
    case("ConvInteger", bytes_in, Weights(64, 64, 3, 3, dtype=np.int8), np.uint8(128))


def products() -> None:
    case("MatMul Gemm", Fed(256, 768), Weights(768, 768))
    case("MatMul-computed", Fed(12, 256, 64), Fed(12, 64, 256))
    case("MatMul-f64", Fed(256, 384, dtype=np.float64), Weights(384, 384, dtype=np.float64))
    case("MatMul-i32", *[Fed(192, 192, low=-99, high=99, dtype=np.int32)] * 2)
    unsigned = Fed(12, 256, 64, low=0, high=127, dtype=np.uint8)
    case("MatMulInteger", unsigned, Weights(64, 768, dtype=np.int8))
    case("MatMulInteger-computed", unsigned, Fed(12, 64, 256, low=-60, high=60, dtype=np.int8))
    case("Einsum", Fed(8, 128, 64), Fed(8, 256, 64), equation="bqd,bkd->bqk")
    case("Det", Fed(2000, 3, 3))
    heads = Fed(1, 12, 256, 64)
    case("Attention", heads, heads, heads, is_causal=1)
    case("RotaryEmbedding", heads, Fed(1, 256, 32), Fed(1, 256, 32))
    steps = Fed(100, 1, 256)
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        case(name, steps, *[Weights(1, gates * 256, 256)] * 2, hidden_size=256)
    case("LSTM-computed", steps, *[Fed(1, 1024, 256, low=-0.1, high=0.1)] * 2, hidden_size=256)
    case("DFT", Fed(256, 1024, 2), None, np.array(1))
    window = np.hanning(400).astype(np.float32)
    case("STFT", Fed(1, 48_000, 1), np.array(160), window, np.array(400))


# For each way of collecting rows: what the loop starts with, and one turn, which has `row` and `i`.
LOOPS = {
    "scan": ("start = Identity(zero)", "float", "next = Identity(old)"),
    "sequence": ("start = SequenceEmpty()", "seq(float[1,64])", "next = SequenceInsert(old, row)"),
    "concat": ("start = Slice(x, none, none)", "float[?,64]", "next = Concat<axis=0>(old, row)"),
    "scatter": (
        "start = Neg(x)",
        "float[?,64]",
        "at = Reshape(i, ones) next = ScatterND(old, at, row)",
    ),
}
TURNS = (2000, 20_000)


def build_loop(kind: str, turns: int) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    start, carried, turn = LOOPS[kind]
    results = "unused, y0" if kind == "scan" else "last"
    scanned = ", float[1,64] row" if kind == "scan" else ""
    end = {"scan": "", "sequence": "y0 = ConcatFromSequence<axis=0>(last)"}.get(
        kind, "y0 = Neg(last)"
    )
    text = f"""<ir_version: 10, opset_import: ["": {OPSET}]>
    loop (float[N,64] x, int64 turns) => (float[] y0)
    <float zero = {{0}}, int64[1] none = {{0}}, int64[2] ones = {{1, 1}}> {{
        {start}
        {results} = Loop(turns, "", start)
        <body = turn (int64 i, bool more, {carried} old) => (bool still, {carried} next{scanned}) {{
            still = Identity(more) index = Unsqueeze(i, none) raw = Gather(x, index) row = Tanh(raw)
            {turn}
        }}>
        {end}
    }}"""
    return onnx.parser.parse_model(text), {"x": Fed(turns, 64).draw(), "turns": np.array(turns)}


def build(name: str) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    operator, *details = name.split("-")
    if operator == "Loop":
        return build_loop(details[0], int(details[1]))

    operands, attributes, output_count = CASES[name]
    names: list[str] = []
    feeds: dict[str, np.ndarray] = {}
    constants = []
    for operand in operands:
        names.append("" if operand is None else f"x{len(names)}")
        array = operand.draw() if isinstance(operand, Fed) else np.asarray(operand)
        if isinstance(operand, Fed) and not isinstance(operand, Weights):
            feeds[names[-1]] = array
        elif operand is not None:
            constants.append(onnx.numpy_helper.from_array(array, names[-1]))

    helper = onnx.helper
    outputs = [f"y{k}" for k in range(output_count)]
    node = helper.make_node(operator, names, outputs, **attributes)
    inputs = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for key, x in feeds.items()
    ]
    results = [helper.make_empty_tensor_value_info(key) for key in outputs]
    graph = helper.make_graph([node], name, inputs, results, constants)
    opsets = [helper.make_opsetid("", OLDER_OPSETS.get(operator, OPSET))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def write(folder: Path) -> None:
    model, feeds = build(folder.name)
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    outputs = dict(zip([y.name for y in model.graph.output], session.run(None, feeds), strict=True))

    data = folder / "test_data_set_0"
    data.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    for kind, arrays in (("input", feeds), ("output", outputs)):
        for k, (key, array) in enumerate(arrays.items()):
            onnx.save_tensor(onnx.numpy_helper.from_array(array, key), data / f"{kind}_{k}.pb")
    first = outputs["y0"]
    tolerances = {"rtol": 0.0, "atol": 0.0}
    if first.dtype.kind == "f":
        tolerances = {"rtol": 1e-3, "atol": 2e-4 * float(np.abs(first).max())}
    (folder / "data.json").write_text(json.dumps(tolerances))


def main() -> None:
    for declare in (elementwise, reductions, movement, images, products):
        declare()
    names = [*CASES, *(f"Loop-{kind}-{turns}" for kind in LOOPS for turns in TURNS)]
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(names):
        sys.exit(f"{__doc__}\nNames: {' '.join(names)}")
    for name in sys.argv[2:] or names:
        write(Path(sys.argv[1], name))


if __name__ == "__main__":
    main()

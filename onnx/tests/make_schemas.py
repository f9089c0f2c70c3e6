"""Lists the operators' schemas in `src/operators/schema/schemas.txt`.

They are ONNX's, and those of ONNX Runtime's own operators that run on the CPU. For the tests that
walk that list, it also writes models of one node to `samples.pb`, mostly from ONNX's own cases.
Needs `onnx` and `onnxruntime`. Usage: `python make_schemas.py`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.case.node import collect_testcases
from onnxruntime.capi import onnxruntime_pybind11_state as registry

HERE = Path(__file__).parent
# The optimiser writes these on Arm, so a build for x86 lists no CPU kernel for them.
ON_ARM = {
    ("com.microsoft", "NhwcFusedConv"),
    ("com.ms.internal.nhwc", "AveragePool"),
    ("com.ms.internal.nhwc", "GlobalAveragePool"),
    ("com.ms.internal.nhwc", "MaxPool"),
}
# ONNX has no case of one node for these.
FURTHER_SAMPLES = [
    "(float[1, 2] x) => (int32[] y) { y = Multinomial(x) }",
    "(float[2] x) => (optional(float[]) y) { y = Optional(x) }",
    "() => (float[] y) { y = RandomNormal<shape = [2]>() }",
    "(float[2] x) => (float[] y) { y = RandomNormalLike(x) }",
    "() => (float[] y) { y = RandomUniform<shape = [2]>() }",
    "(float[2] x) => (float[] y) { y = RandomUniformLike(x) }",
    "(seq(float[]) x, int64 k) => (float[] y) { y = SequenceAt(x, k) }",
    "(float[2] x) => (seq(float[]) y) { y = SequenceConstruct(x) }",
    "() => (seq(float[]) y) { y = SequenceEmpty() }",
    "(seq(float[]) x) => (int64 y) { y = SequenceLength(x) }",
]


def schemas() -> Iterator[Any]:
    """Every version of every operator. Where both have one, ONNX's counts."""
    standard = onnx.defs.get_all_schemas_with_history()
    yield from standard
    known = {(schema.domain, schema.name, schema.since_version) for schema in standard}
    kernels = registry.get_all_opkernel_def()
    on_cpu = {(k.domain, k.op_name) for k in kernels if k.provider == "CPUExecutionProvider"}
    for schema in registry.get_all_operator_schema():
        is_new = (schema.domain, schema.name, schema.since_version) not in known
        if is_new and (schema.domain, schema.name) in on_cpu | ON_ARM:
            yield schema


def ports(parameters: list[Any]) -> str:
    return " ".join(p.name + ("*" if p.option.name == "Variadic" else "") for p in parameters)


def attribute(name: str, spec: Any) -> str:
    default = onnx.AttributeProto.FromString(spec._default_value)
    entry = f"{name}:{spec.type.name.lower()}"
    if default.type == default.INT:
        return f"{entry}={default.i}"
    if default.type == default.FLOAT:
        return f"{entry}={np.float32(default.f)!s}"
    if default.type == default.STRING:
        return f"{entry}={default.s.decode()}"
    return entry


def write_schemas() -> None:
    lines = [
        f"# Written by make_schemas.py, from ONNX {onnx.__version__} and ONNX Runtime "
        f"{ort.__version__}.",
        "# domain|operator|since opset|inputs|outputs|attributes",
    ]
    previous = None
    for schema in sorted(schemas(), key=lambda s: (s.domain, s.name, s.since_version)):
        operator = f"{schema.domain or 'ai.onnx'}|{schema.name}"
        attributes = " ".join(attribute(*each) for each in sorted(schema.attributes.items()))
        facts = f"{ports(schema.inputs)}|{ports(schema.outputs)}|{attributes}"
        # Most versions only allow further types.
        if (operator, facts) != previous:
            lines.append(f"{operator}|{schema.since_version}|{facts}")
        previous = (operator, facts)
    (HERE.parent / "src/operators/schema/schemas.txt").write_text("\n".join(lines) + "\n")


def features(model: onnx.ModelProto) -> set[tuple[str, str, object]]:
    """The inputs, outputs and attributes that the model's one node has."""
    [node] = model.graph.node
    found: set[tuple[str, str, object]] = set()
    found |= {(node.op_type, "input", k) for k, name in enumerate(node.input) if name}
    found |= {(node.op_type, "output", k) for k, name in enumerate(node.output) if name}
    return found | {(node.op_type, "attribute", each.name) for each in node.attribute}


def has_strings(model: onnx.ModelProto) -> bool:
    ports = [*model.graph.input, *model.graph.output]
    return any(port.type.tensor_type.elem_type == onnx.TensorProto.STRING for port in ports)


def write_samples() -> None:
    """A `GraphProto` serves as the container: each initializer's raw data is one model."""
    models = [case.model for case in collect_testcases() if case.model is not None]
    for text in FURTHER_SAMPLES:
        models.append(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 22]> g {text}'))
    usable = [m for m in models if len(m.graph.node) == 1 and not has_strings(m)]
    container = onnx.GraphProto()
    covered: set[tuple[str, str, object]] = set()
    for model in sorted(usable, key=lambda model: (model.ByteSize(), model.graph.name)):
        if not features(model) <= covered:
            covered |= features(model)
            container.initializer.add(raw_data=model.SerializeToString())
    (HERE / "samples.pb").write_bytes(container.SerializeToString())


if __name__ == "__main__":
    write_schemas()
    write_samples()

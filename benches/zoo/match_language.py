#!/usr/bin/env python3
"""Compares the logits of language.py's models with ONNX Runtime's, over prompts and several steps.

    match_language.py FOLDER... [--release target/release]

Each model runs as plain tensors through `tindra run`, and each decoder of text alone also through
the generator, by the example `logits`. The exact result is ONNX Runtime's with no `accuracy_level`.
Dynamic quantization magnifies any rounding, so there it is that of the float model.
An error is the root mean square of the differences, relative to that of the exact logits. Tindra's
must be about as small as rounding, or as ONNX Runtime's own with the file as it is.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np  # noqa: E402
import onnx  # noqa: E402
import onnxruntime as ort  # noqa: E402

Array = np.typing.NDArray[Any]
Tensors = dict[str, Array]

STEPS = 6
ROUNDING = {np.float32: 1e-4, np.float16: 1e-2}
CHANCE = 1.1
"""Two ways of rounding to 8 bits that are equally good differ by so much over the prompts."""
ENCODED = 12
WINDOW_BUFFER = 64
TEXTS = [
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the weather"
    " in a book that nobody else had ever read. One night in November, he saw that",
    "To make the dough, rub the cold butter into the flour until it looks like crumbs, and then",
    "The committee met on 12 March, approved the accounts for the year, and decided that",
    "def mean(values):\n    total = 0\n    for value in values:\n        total +=",
    "Glaciers form where more snow falls in winter than melts in summer. Over centuries, the",
    "Am Morgen lag Nebel über dem Fluss, und die Fähre wartete am Ufer, bis",
    "Dear Sir or Madam, the parcel that I ordered three weeks ago has still not arrived, so I",
    "A prime number has exactly two divisors. The first few are 2, 3, 5, 7, 11 and",
]
"""On one prompt alone, either engine's error with 8 bits can be twice the other's."""


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


class Reference:
    """A model on ONNX Runtime."""

    def __init__(self, path: Path, *, is_exact: bool) -> None:
        model = onnx.load(path)
        nodes = [node for graph in graphs(model.graph) for node in graph.node]
        self.is_dynamic = any(node.op_type == "DynamicQuantizeLinear" for node in nodes)
        halves = (x.data_type == onnx.TensorProto.FLOAT16 for x in model.graph.initializer)
        self.rounding = ROUNDING[np.float16 if any(halves) else np.float32]
        config = path.with_name("genai_config.json")
        decoder = json.loads(config.read_text())["model"]["decoder"] if config.exists() else {}
        self.head_size = decoder.get("head_size")
        self.windowed: set[str] = set()
        for node in nodes:
            for attribute in node.attribute:
                if attribute.name == "accuracy_level" and is_exact:
                    attribute.i = 1
                if attribute.name == "sliding_window_cache" and attribute.i:
                    self.windowed.update(node.input[3:5])
            # The builder repeats the positions three times, which ONNX Runtime's kernel refuses.
            if node.op_type == "RotaryEmbedding" and position_rank(model, node.input[1]) == 3:
                pick_first_positions(model, node)
        options = ort.SessionOptions()
        # Without this, its products of bytes saturate on AVX2.
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.log_severity_level = 3
        self.session = ort.InferenceSession(model.SerializeToString(), options)
        self.inputs = {port.name: port for port in self.session.get_inputs()}

    def feed(self, tokens: list[int], length: int, outputs: Tensors, earlier: Tensors) -> Tensors:
        """The inputs for these tokens, after the step that had `earlier` and gave `outputs`."""
        feed: Tensors = {}
        for name, port in self.inputs.items():
            positions = np.arange(length, length + len(tokens))[None]
            present = name.replace("past_key_values", "present").replace("past", "present")
            if name == "input_ids":
                feed[name] = np.array([tokens])
            elif name == "attention_mask":
                feed[name] = np.ones((1, length + len(tokens)), np.int64)
            elif name == "position_ids":
                feed[name] = np.stack([positions] * 3) if len(port.shape) == 3 else positions
            elif name == "use_cache_branch":
                feed[name] = np.array([length > 0])
            elif name == "cache_position":
                feed[name] = positions[0]
            elif name == "encoder_attention_mask":
                feed[name] = np.ones((1, ENCODED), np.int64)
            elif not name.startswith("past"):
                shape = [1, *(x if isinstance(x, int) else ENCODED for x in port.shape[1:])]
                # About the size of what T5's encoder gives.
                feed[name] = np.random.default_rng(0).normal(0, 0.15, shape).astype(np.float32)
            elif length == 0:
                feed[name] = self.empty_past(port)
            else:
                # A merged decoder gives the encoder's keys only in its first step.
                is_given = present in outputs and outputs[present].size > 0
                feed[name] = outputs[present] if is_given else earlier[name]
        return feed

    def empty_past(self, port: Any) -> Array:
        last = len(port.shape) - 1
        named: dict[int, Any] = {
            0: 1,
            2: WINDOW_BUFFER * (port.name in self.windowed),
            last: self.head_size,
        }
        shape = [x if isinstance(x, int) else named.get(i, 0) for i, x in enumerate(port.shape)]
        return np.zeros(shape, np.float16 if "16" in port.type else np.float32)

    def steps(self, rows: list[list[int]]) -> Iterator[tuple[Tensors, Array]]:
        """Each step's inputs, and its first output."""
        names = [port.name for port in self.session.get_outputs()]
        feed: Tensors = {}
        outputs: Tensors = {}
        length = 0
        for tokens in rows:
            feed = self.feed(tokens, length, outputs, feed)
            outputs = dict(zip(names, self.session.run(None, feed), strict=True))
            length += len(tokens)
            yield feed, outputs[names[0]].astype(np.float32)


def position_rank(model: onnx.ModelProto, name: str) -> int:
    ports = [x for x in [*model.graph.input, *model.graph.value_info] if x.name == name]
    return len(ports[0].type.tensor_type.shape.dim) if ports else 0


def pick_first_positions(model: onnx.ModelProto, node: onnx.NodeProto) -> None:
    zero, picked = f"{node.name}/zero", f"{node.name}/positions"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), zero))
    model.graph.node.append(onnx.helper.make_node("Gather", [node.input[1], zero], [picked]))
    node.input[1] = picked


def error(actual: Array, exact: Array) -> float:
    return float(np.linalg.norm(actual - exact) / np.linalg.norm(exact))


def run_tensors(tindra: Path, model: Path, feed: Tensors, output: str) -> Array:
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = Path(folder, "in.npz"), Path(folder, "out.npz")
        np.savez(inputs, **feed)  # type: ignore[arg-type]
        command = [tindra, "run", model, "--input", inputs, "--out", outputs]
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        return np.load(outputs)[output].astype(np.float32)


def generate(example: Path, model: Path, text_folder: Path, prompt: list[int]) -> tuple[Any, Array]:
    """The tokens of an answer, and their logits."""
    with tempfile.TemporaryDirectory() as folder:
        for file in text_folder.glob("*.json"):
            Path(folder, file.name).symlink_to(file.resolve())
        for file in model.parent.glob(f"{model.name}*"):
            os.link(file, Path(folder, file.name))
        command = [str(example), folder, str(STEPS), *map(str, prompt)]
        done = subprocess.run(command, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    tokens = [int(token) for token in done.stderr.split()]
    return tokens, np.frombuffer(done.stdout, "<f4").reshape(STEPS, -1)


def compare(model: Path, release: Path) -> Iterator[tuple[str, float, float, float]]:
    """For each way of running: Tindra's error, ONNX Runtime's, and what rounding allows."""
    text_folder = model.parent
    if not (text_folder / "tokenizer.json").exists():
        text_folder = text_folder.with_name(f"{text_folder.name.split('-')[0]}-optimum")
    theirs = Reference(model, is_exact=False)
    exact = Reference(text_folder / model.name if theirs.is_dynamic else model, is_exact=True)
    errors: dict[str, list[tuple[float, float]]] = {}
    for prompt in tokenize(text_folder):
        for way, ours, own in compare_on(prompt, model, text_folder, release, exact, theirs):
            errors.setdefault(way, []).append((ours, own))
    for way, pairs in errors.items():
        ours, own = np.sqrt(np.square(pairs).mean(axis=0))
        yield way, ours, own, exact.rounding


def compare_on(
    prompt: list[int],
    model: Path,
    text_folder: Path,
    release: Path,
    exact: Reference,
    theirs: Reference,
) -> Iterator[tuple[str, float, float]]:
    has_past = any(name.startswith("past") for name in exact.inputs)
    rows = [prompt, [7], [11]] if has_past else [prompt]

    steps = list(exact.steps(rows))
    name = exact.session.get_outputs()[0].name
    expected = np.concatenate([logits.ravel() for _, logits in steps])
    ours = [run_tensors(release / "tindra", model, feed, name).ravel() for feed, _ in steps]
    own = [theirs.session.run([name], feed)[0].ravel() for feed, _ in steps]
    errors = [error(np.concatenate(logits), expected) for logits in (ours, own)]
    yield "tensors", errors[0], errors[1]

    if has_past and not any("encoder" in name for name in exact.inputs):
        tokens, logits = generate(release / "examples/logits", model, text_folder, prompt)
        rows = [prompt, *([token] for token in tokens[:-1])]
        last = [np.stack([x[0, -1] for _, x in engine.steps(rows)]) for engine in (exact, theirs)]
        yield "generator", error(logits, last[0]), error(last[1], last[0])


def tokenize(folder: Path) -> list[list[int]]:
    import transformers

    file = str(folder / "tokenizer.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file)
    return [tokenizer.encode(text) for text in TEXTS]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--release", type=Path, default=Path("target/release"))
    args = parser.parse_args()
    failures = 0
    for model in (file for folder in args.folders for file in sorted(folder.glob("*.onnx"))):
        # It cannot take a first step. The merged decoder has the same graph in a branch.
        if model.name == "decoder_with_past_model.onnx":
            continue
        label = f"{model.parent.name}/{model.name}"
        try:
            for way, ours, theirs, rounding in compare(model, args.release):
                passes = ours <= max(rounding, CHANCE * theirs)
                failures += not passes
                verdict = "ok" if passes else "FAILS"
                print(f"{label:44} {way:10} {ours:.2e}  ONNX Runtime {theirs:.2e}  {verdict}")
        except Exception as problem:
            failures += 1
            print(f"{label:44} FAILS: {problem}")
        sys.stdout.flush()
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()

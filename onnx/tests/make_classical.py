"""Writes cases for classical models and strings, from seeded random nodes and ONNX Runtime.

python make_classical.py            # the few under `cases/`, after `make_cases.py`
python make_classical.py OUT COUNT  # so many of one node each, for `tindra check OUT`
"""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

ML = "ai.onnx.ml"
DICE = random.Random(0)
WORDS = ["a", "Bb", "cc c", "", "Zürich", "東京", "the", "THE"]
THRESHOLDS = [-1.0, -0.0, 0.0, 0.1, 0.5, 1.0, 2.0, np.inf, -np.inf]
MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
ROWS, FEATURES = 70, 3

Node = tuple[str, str, list[str], int, dict[str, Any]]
"""A domain, an operator, its inputs, its number of outputs, and its attributes."""


def some(choices: list[Any], count: int) -> list[Any]:
    return DICE.choices(choices, k=count)


def reals(count: int) -> list[float]:
    return [DICE.uniform(-1, 1) for _ in range(count)]


def tensor(values: list[Any], dtype: Any) -> Any:
    return numpy_helper.from_array(np.array(values, dtype))


def inputs() -> dict[str, Any]:
    awkward = np.array(some([*THRESHOLDS, 0.3, 3.0, np.nan], ROWS * FEATURES)).reshape(ROWS, -1)
    texts = [" ".join(some(WORDS, DICE.randint(0, 5))) + DICE.choice(["", ", x"]) for _ in range(6)]
    return {
        "awkward": awkward.astype(np.float32),
        "doubles": awkward,
        "x": np.array(reals(5 * FEATURES), np.float32).reshape(5, -1),
        "ints": np.array(some([0, 1, 2], 4 * FEATURES)).reshape(4, -1),
        "picks": np.array([2, 0]),
        "words": np.array(some(WORDS, 12), object),
        "texts": np.array(texts, object),
        "by_word": dict(zip(DICE.sample(WORDS, 3), reals(3), strict=True)),
        "by_number": dict(zip(DICE.sample(range(6), 3), reals(3), strict=True)),
    }


def labels(count: int, ints: str) -> dict[str, Any]:
    as_ints = {ints: DICE.sample(range(9), count)}
    return DICE.choice([as_ints, {"classlabels_strings": DICE.sample(WORDS, count)}])


def listed_trees(
    prefix: str, targets: list[int], x: str, *, is_positive: bool, is_full: bool
) -> dict[str, Any]:
    """Weights are eighths, so that ties are exact. In a full tree each leaf has every target."""
    nodes: list[list[Any]] = []
    weights: list[tuple[int, int, int, float]] = []

    def grow(tree: int, start: int, depth: int) -> int:
        node: list[Any] = [tree, len(nodes) - start, "LEAF", 0, 0.0, 0, 0, 0]
        nodes.append(node)
        if depth and DICE.random() < 0.85:
            test = [DICE.choice(MODES), DICE.randrange(FEATURES), DICE.choice(THRESHOLDS)]
            node[2:] = [*test, DICE.randrange(2), *(grow(tree, start, depth - 1) for _ in "tf")]
        else:
            for target in DICE.sample(
                targets, DICE.randint(len(targets) if is_full else 1, len(targets))
            ):
                weights.append((tree, node[1], target, DICE.randint(is_positive * 3 - 3, 3) / 8))
        return node[1]

    for tree in range(DICE.randint(1, 4)):
        grow(tree, len(nodes), DICE.choice([1, 3, 3] if len(sys.argv) == 1 else [1, 3, 7]))
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids"
    names_of_nodes = [f"nodes_{name}" for name in [*names.split(), "falsenodeids"]]
    names_of_weights = [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    lists = [*zip(*nodes, strict=True), *zip(*weights, strict=True)]
    attributes = dict(zip(names_of_nodes + names_of_weights, lists, strict=True))
    if x == "doubles":
        for name in ("nodes_values", f"{prefix}_weights"):
            attributes[f"{name}_as_tensor"] = tensor(list(attributes.pop(name)), np.float64)
    return attributes


def base_values(count: int, x: str) -> dict[str, Any]:
    values = some([-0.25, 0.125, 0.5], count)
    stored = {"base_values_as_tensor": tensor(values, np.float64)}
    return {} if not count else stored if x == "doubles" else {"base_values": values}


def tree_regressor() -> Node:
    x, targets = DICE.choice(["awkward", "doubles"]), DICE.randint(1, 3)
    # ONNX Runtime drops the base value of a target that gets no weight.
    base = base_values(DICE.choice([0, targets]), x)
    attributes = (
        listed_trees("target", list(range(targets)), x, is_positive=False, is_full=bool(base))
        | base
    )
    attributes["aggregate_function"] = DICE.choice(["SUM", "AVERAGE", "MIN", "MAX"])
    attributes["post_transform"] = DICE.choice(TRANSFORMS[:3])
    return ML, "TreeEnsembleRegressor", [x], 1, {**attributes, "n_targets": targets}


def tree_classifier() -> Node:
    x, classes = DICE.choice(["awkward", "doubles", "ints"]), DICE.choice([2, 2, 3, 4])
    weighted = DICE.choice([[0], [0], [1], [0, 1]]) if classes == 2 else list(range(classes))
    # With one base value, ONNX Runtime leaves some scores of two weighted classes unset.
    base = base_values(DICE.choice([0, classes] + [1] * (len(weighted) == 1)), x)
    is_positive, is_full = DICE.random() < 0.5, bool(base) and classes == 2
    attributes = listed_trees("class", weighted, x, is_positive=is_positive, is_full=is_full) | base
    attributes |= labels(classes, "classlabels_int64s")
    attributes["post_transform"] = DICE.choice(TRANSFORMS[:3])
    return ML, "TreeEnsembleClassifier", [x], 2, attributes


def tree_ensemble() -> Node:
    x = DICE.choice(["awkward", "doubles"])
    dtype = np.float64 if x == "doubles" else np.float32
    # Two full trees of three branches each.
    modes = some([0, 1, 2, 3, 4, 5, 6, 6], 6)
    sets = [[*DICE.sample([0.0, 0.1, 0.5, 2.0, 3.0], 3), np.nan] for mode in modes if mode == 6]
    attributes = {
        "n_targets": 2,
        "tree_roots": [0, 3],
        "aggregate_function": DICE.randrange(4),
        # ONNX Runtime takes 1 for 2, and 2 for 1.
        "post_transform": DICE.choice([0, 0, 3]),
        "nodes_modes": tensor(modes, np.uint8),
        "nodes_featureids": some(list(range(FEATURES)), 6),
        "nodes_splits": tensor(some(THRESHOLDS, 6), dtype),
        "nodes_missing_value_tracks_true": some([0, 1], 6),
        "nodes_truenodeids": [1, 0, 2, 4, 4, 6],
        "nodes_falsenodeids": [2, 1, 3, 5, 5, 7],
        "nodes_trueleafs": [0, 1, 1] * 2,
        "nodes_falseleafs": [0, 1, 1] * 2,
        "leaf_targetids": some([0, 1], 8),
        "leaf_weights": tensor(reals(8), dtype),
        "membership_values": tensor(sum(sets, []), dtype) if sets else None,
    }
    return ML, "TreeEnsemble", [x], 1, attributes


def linear_classifier() -> Node:
    rows = DICE.randint(1, 3)
    attributes = {"coefficients": reals(rows * FEATURES), "intercepts": reals(rows)}
    attributes |= labels(max(rows, 2), "classlabels_ints")
    return (
        ML,
        "LinearClassifier",
        ["x"],
        2,
        {**attributes, "post_transform": DICE.choice(TRANSFORMS)},
    )


def linear_regressor() -> Node:
    rows, transform = DICE.randint(1, 3), DICE.choice([*TRANSFORMS, "PROBIT"])
    coefficients = [x / 8 for x in reals(rows * FEATURES)]
    attributes = {"coefficients": coefficients, "intercepts": [0.45] * rows, "targets": rows}
    return ML, "LinearRegressor", ["x"], 1, {**attributes, "post_transform": transform}


def kernel(vectors: int) -> dict[str, Any]:
    kind = DICE.choice(["LINEAR", "POLY", "RBF", "SIGMOID"])
    parameters = [0.7, 0.2, float(DICE.randint(2, 4))]
    return {"kernel_type": kind, "kernel_params": parameters, "support_vectors": reals(vectors * 3)}


def vector_classifier() -> Node:
    classes = DICE.randint(2, 4)
    counts, pairs = some([1, 2, 3], classes), classes * (classes - 1) // 2
    attributes = kernel(sum(counts)) | labels(classes, "classlabels_ints")
    attributes |= {"vectors_per_class": counts, "rho": reals(pairs)}
    attributes["coefficients"] = reals(sum(counts) * (classes - 1))
    attributes["post_transform"] = DICE.choice(TRANSFORMS[:3])
    if DICE.random() < 0.6:
        attributes |= {"prob_a": reals(pairs), "prob_b": reals(pairs)}
    return ML, "SVMClassifier", ["x"], 2, attributes


def vector_regressor() -> Node:
    attributes = kernel(4) | {"n_supports": 4, "coefficients": reals(4), "rho": reals(1)}
    return ML, "SVMRegressor", ["x"], 1, {**attributes, "one_class": DICE.randrange(2)}


def label_encoder() -> Node:
    lists: dict[str, list[Any]] = {
        "strings": WORDS,
        "int64s": [0, 1, 5, 7],
        "floats": [0.0, 0.5, 2.0, np.nan],
    }
    keys, values = some(list(lists), 2)
    attributes: dict[str, Any] = {f"keys_{keys}": DICE.sample(lists[keys], 3)}
    attributes[f"values_{values}"] = some(lists[values], 3)
    x = {"strings": "words", "int64s": "ints", "floats": "awkward"}[keys]
    return ML, "LabelEncoder", [x], 1, attributes


def tokenizer() -> Node:
    patterns = [r"\b\w\w+\b", r"[a-z]+|[a-z]+ c", r"\S+", "[^ ,]*"]
    separators = [[" "], [",", " +"], ["c", r"\s"]]
    rule: Any = DICE.choice(
        [{"tokenexp": DICE.choice(patterns)}, {"separators": DICE.choice(separators)}]
    )
    settings = {"mark": DICE.randrange(2), "mincharnum": DICE.randint(1, 2), "pad_value": "#"}
    rule = DICE.choice([rule, rule, {"separators": [""], "mincharnum": 1}])
    return "com.microsoft", "Tokenizer", ["texts"], 1, settings | rule


def ngrams() -> Node:
    pools: list[Any] = [("words", "strings", WORDS), ("ints", "int64s", [0, 1, 2])]
    x, kind, items = DICE.choice(pools)
    pairs = DICE.sample([(a, b) for a in items for b in items], 6)
    attributes = {
        f"pool_{kind}": [*items[:3], *sum(pairs, ())],
        "ngram_counts": [0, 3],
        "ngram_indexes": DICE.sample(range(9), 9),
        "min_gram_length": DICE.randint(1, 2),
        "max_gram_length": 2,
        "max_skip_count": DICE.randrange(3),
        "mode": DICE.choice(["TF", "IDF", "TFIDF"]),
        "weights": reals(9),
    }
    return "", "TfIdfVectorizer", [x], 1, attributes


def simple(domain: str, operator: str, *variants: tuple[str, dict[str, Any]]) -> list[Any]:
    """Each variant is the inputs' names, and the attributes."""
    outputs = 1 + (operator == "StringSplit")
    nodes = [(domain, operator, names.split(), outputs, values) for names, values in variants]
    return [lambda node=node: node for node in nodes]


CATEGORIES = {"cats_strings": WORDS[:2], "cats_int64s": [1, 2]}
STOPWORDS = {"stopwords": ["the"], "locale": "C.UTF-8"}
NODES_BY_OPSET: dict[int, list[Callable[[], Node]]] = {
    1: [
        *simple(
            ML, "LabelEncoder", *((x, {"classes_strings": WORDS[:2]}) for x in ("words", "ints"))
        ),
        *simple(ML, "ArrayFeatureExtractor", ("x picks", {}), ("words ints", {})),
        *simple(ML, "Binarizer", ("x", {"threshold": 0.25})),
        *simple(
            ML, "CastMap", ("by_number", {}), ("by_number", {"map_form": "SPARSE", "max_map": 5})
        ),
        *simple(ML, "CategoryMapper", ("words", CATEGORIES), ("ints", CATEGORIES)),
        *simple(ML, "DictVectorizer", ("by_word", {"string_vocabulary": WORDS[2:]})),
        *simple(ML, "DictVectorizer", ("by_number", {"int64_vocabulary": [4, 0, 1]})),
        *simple(ML, "FeatureVectorizer", ("x x", {"inputdimensions": [2, 4]})),
        *simple(ML, "Imputer", ("ints", {"imputed_value_int64s": [7], "replaced_value_int64": 1})),
        *simple(
            ML,
            "Imputer",
            ("awkward", {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan}),
        ),
        *simple(ML, "Normalizer", *(("x", {"norm": norm}) for norm in ("MAX", "L1", "L2"))),
        *simple(ML, "OneHotEncoder", ("words", {"cats_strings": WORDS[:3]})),
        *simple(ML, "OneHotEncoder", ("ints", {"cats_int64s": [2, 0, 1], "zeros": 0})),
        *simple(ML, "Scaler", ("ints", {"offset": [1.0, 0.5, 2.0], "scale": [3.0, 1.0, 0.1]})),
        *simple(ML, "ZipMap", ("x", {"classlabels_strings": ["b", "é", "a"]})),
        *simple(ML, "ZipMap", ("x", {"classlabels_int64s": [5, 1, 3]})),
        *simple("com.microsoft", "CDist", ("x x", {"metric": "sqeuclidean"})),
        *simple(
            "com.microsoft",
            "MurmurHash3",
            *((x, {"seed": 3, "positive": 0}) for x in ("words", "ints")),
        ),
        *simple("", "StringConcat", ("words words", {})),
        *simple("", "RegexFullMatch", ("words", {"pattern": r"\w+|c+ c"})),
        *simple("", "StringSplit", ("texts", {"delimiter": "c ", "maxsplit": 2}), ("texts", {})),
        *simple("", "StringNormalizer", ("words", {**STOPWORDS, "case_change_action": "UPPER"})),
        *simple("", "StringNormalizer", ("words", {**STOPWORDS, "is_case_sensitive": 1})),
        *simple(
            "",
            "Cast",
            ("awkward", {"to": TensorProto.STRING}),
            ("ints", {"to": TensorProto.STRING}),
        ),
        *simple("", "Equal", ("words words", {})),
        *[linear_classifier, linear_regressor, vector_classifier, vector_regressor] * 3,
        *[tokenizer, ngrams] * 3,
    ],
    3: [*[tree_classifier] * 8, *[tree_regressor, label_encoder] * 3],
    5: [tree_ensemble, label_encoder] * 3,
}


def port(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        key = TensorProto.STRING if name == "by_word" else TensorProto.INT64
        number = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
        return helper.make_value_info(name, helper.make_map_type_proto(key, number))
    dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, dtype, [f"{name}_rows", *value.shape[1:]])


def stored(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return numpy_helper.from_dict({k: np.array(v, np.float32) for k, v in value.items()}, name)
    if isinstance(value, list):
        rows = [{k: np.array(v, np.float32) for k, v in row.items()} for row in value]
        return numpy_helper.from_list(rows, name)
    return numpy_helper.from_array(value, name)


def write(folder: Path, opset: int, nodes: list[Node]) -> None:
    protos = []
    for number, (domain, operator, names, count, attributes) in enumerate(nodes):
        outputs = [f"{operator}_{number}_{k}" for k in range(count)]
        protos.append(helper.make_node(operator, names, outputs, domain=domain, **attributes))
    feed = {k: v for k, v in inputs().items() if any(k in node.input for node in protos)}
    outputs = [name for node in protos for name in node.output]
    ports = [port(*entry) for entry in feed.items()]
    graph = helper.make_graph(protos, "g", ports, map(helper.make_empty_tensor_value_info, outputs))
    opsets = [helper.make_opsetid(*x) for x in (("", 20), (ML, opset), ("com.microsoft", 1))]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    results = ort.InferenceSession(model.SerializeToString(), options).run(None, feed)

    data = folder / "test_data_set_0"
    data.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    (folder / "data.json").write_text(json.dumps({"rtol": 1e-4, "atol": 2e-5}) + "\n")
    for kind, values in (("input", feed.items()), ("output", zip(outputs, results, strict=True))):
        for index, entry in enumerate(values):
            (data / f"{kind}_{index}.pb").write_bytes(stored(*entry).SerializeToString())


def main() -> None:
    if len(sys.argv) == 1:
        for opset, makers in NODES_BY_OPSET.items():
            folder = Path(__file__).parent / "cases" / f"classical_{opset}"
            write(folder, opset, [make() for make in makers])
        return
    for number in range(int(sys.argv[2])):
        opset = DICE.choice(list(NODES_BY_OPSET))
        node = DICE.choice(NODES_BY_OPSET[opset])()
        write(Path(sys.argv[1], f"{node[1]}_{number}"), opset, [node])


if __name__ == "__main__":
    main()

"""Writes `folders`: two tiny random BERTs, and what sentence-transformers makes of them.

It needs torch, onnx, transformers and sentence-transformers.
"""

import json
import shutil
import string
import tempfile
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer

FOLDERS = Path(__file__).parent / "folders"
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
QUERY = "where does the cat sleep"
TEXTS = [
    "the cat sleeps",
    "",
    "A dog, the CAT and 猫.",
    "the dog sleeps",
    "a",
    "the cat and the dog " * 9 + "sleep",
    "Zürich",
]


class Positional(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(INPUTS, inputs, strict=True)))[0]


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n")


def make(kind: type, output: str, folder: Path) -> None:
    """Saves a model for PyTorch and for ONNX, with its tokenizer."""
    words = ["the", "cat", "dog", "and", "sleep", "query", ":", ",", ".", "猫"]
    letters = [prefix + letter for prefix in ["", "##"] for letter in string.ascii_lowercase]
    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *words, *letters]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    BertTokenizer(vocab=vocabulary, model_max_length=32).save_pretrained(folder)
    config = BertConfig(
        vocab_size=len(tokens),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        max_position_embeddings=32,
        initializer_range=0.5,
        pad_token_id=1,
        num_labels=1,
    )
    model = kind(config).eval()
    model.save_pretrained(folder)

    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    (folder / "onnx").mkdir()
    torch.onnx.export(
        Positional(model).eval(),
        (mask * 5, mask, mask * 0),
        folder / "onnx/model.onnx",
        input_names=INPUTS,
        output_names=[output],
        dynamic_axes={name: {0: "batch", 1: "sequence"} for name in INPUTS},
        dynamo=False,
    )


def keep(made: Path, name: str, expected: object) -> None:
    shutil.rmtree(FOLDERS / name, ignore_errors=True)
    shutil.copytree(made, FOLDERS / name, ignore=shutil.ignore_patterns("*.safetensors"))
    write_json(FOLDERS / name / "expected.json", expected)


def rounded(array: Any) -> Any:
    return array.astype(float).round(6).tolist()


def embedder(folder: Path) -> None:
    make(BertModel, "last_hidden_state", folder)
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 24})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "query: "}})

    def embed(pooling: dict[str, Any], prompt_name: str | None = None) -> dict[str, Any]:
        write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 8, **pooling})
        vectors = SentenceTransformer(str(folder)).encode(TEXTS, prompt_name=prompt_name)
        return {"pooling": pooling, "prompt_name": prompt_name, "embeddings": rounded(vectors)}

    cases = [embed({"pooling_mode": mode}) for mode in POOLINGS]
    cases.append(embed({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}))
    cases.append(embed({"pooling_mode": "mean", "include_prompt": False}, "query"))
    cases.append(embed({"pooling_mode": "mean"}, "query"))
    # The folder is left as this last case has it.
    cases.append(embed({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}))
    keep(folder, "embedder", {"texts": TEXTS, "cases": cases})


def reranker(folder: Path) -> None:
    make(BertForSequenceClassification, "logits", folder)
    model = CrossEncoder(str(folder), activation_fn=torch.nn.Identity())
    cases = [
        {"query": query, "scores": rounded(model.predict([(query, text) for text in TEXTS]))}
        for query in [QUERY, QUERY * 9]
    ]
    keep(folder, "reranker", {"texts": TEXTS, "cases": cases})


if __name__ == "__main__":
    torch.manual_seed(0)
    for write in [embedder, reranker]:
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch))

#!/usr/bin/env python3
"""Compares the server's embeddings from MiniLM with sentence-transformers'."""

import argparse
import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import wire
from huggingface_hub import hf_hub_download, snapshot_download
from sentence_transformers import SentenceTransformer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EXPORT = "Xenova/all-MiniLM-L6-v2"
TEXTS = [
    "A cat sleeps on the mat.",
    "",
    "  spaces,\ttabs and\r\nlines [SEP] ",
    "Größere Änderungen übernimmt der Bürgermeister.",
    "Кошка спит на ковре.",
    "猫はマットの上で寝ています。",
    "القطة نائمة على السجادة 🐈",
    *(" ".join(f"word{n}" for n in range(count)) for count in [40, 90, 127, 128, 2000]),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tindra", help="the program")
    tindra = parser.parse_args().tindra
    expected = SentenceTransformer(MODEL, device="cpu").encode(TEXTS)
    requests = [
        wire.post("/embed", json.dumps({"inputs": TEXTS}).encode()),
        wire.post("/v1/embeddings", json.dumps({"input": TEXTS}).encode()),
    ]

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "minilm")
        shutil.copytree(snapshot_download(MODEL, allow_patterns="*.json"), folder)
        shutil.copy(hf_hub_download(EXPORT, "onnx/model.onnx"), folder)
        with (
            wire.serve(tindra, folder) as (port, _),
            contextlib.closing(wire.Connection(port)) as connection,
        ):
            tei, openai = (json.loads(connection.call(request)[1]) for request in requests)
    for actual in [tei, [item["embedding"] for item in openai["data"]]]:
        difference = np.abs(np.array(actual) - expected).max()
        print(f"the greatest difference is {difference:.1e}")
        assert difference < 1e-4


if __name__ == "__main__":
    main()

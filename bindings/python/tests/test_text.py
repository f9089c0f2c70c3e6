import json
from pathlib import Path

import numpy as np
import pytest

import tindra

FIXTURES = Path(__file__).parents[3] / "text/tests"
TEXTS = ["a cat sleeps", "the dog"]


def test_each_text_gets_its_own_embedding_and_score():
    embedder = tindra.Embedder(FIXTURES / "folders/embedder")
    alone = np.concatenate([embedder.embed([text]) for text in TEXTS])
    assert np.allclose(embedder.embed(TEXTS), alone, atol=1e-5) and not np.allclose(*alone)
    reranker = tindra.Reranker(FIXTURES / "folders/reranker")
    alone = np.concatenate([reranker.score("cat", [text]) for text in TEXTS])
    assert np.allclose(reranker.score("cat", TEXTS), alone, atol=1e-5)


def test_generating():
    generator = tindra.Generator(FIXTURES / "decoders/genai")
    chat = [{"role": "user", "content": "Hello"}]
    schema = {"enum": ["猫", "é"]}
    assert json.loads("".join(generator.generate(chat, json_schema=schema))) in schema["enum"]
    first, second = (
        list(generator.generate("a", max_tokens=8, temperature=1, seed=3)) for _ in "12"
    )
    assert first and first == second
    with pytest.raises(tindra.InvalidArgument, match="robot"):
        generator.generate([{"role": "robot", "content": ""}])

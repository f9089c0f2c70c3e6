#!/usr/bin/env python3
"""Tries a language model through OpenAI's client: greedy answers against transformers', answers to
schemas, urgent embeddings beside eight streams, and the model cut over two workers."""

import argparse
import contextlib
import json
import random
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
import openai
import transformers
import wire
from speed import latencies

QUESTIONS = ["Why is the sky blue?", "Write a poem about a lighthouse.", "Was ist ein Gletscher?"]
FIELDS: dict[str, dict[str, Any]] = {
    "name": {"type": "string", "maxLength": 20},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "is_tame": {"type": "boolean"},
    "colour": {"enum": ["red", "grün", "青"]},
    "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "born": {"type": "string", "format": "date"},
    "scores": {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 1, "maxItems": 4},
    "owner": {"anyOf": [{"type": "null"}, {"type": "string", "maxLength": 12}]},
}


@contextlib.contextmanager
def client(tindra: str, *arguments: object) -> Iterator[tuple[Any, int]]:
    with wire.serve(tindra, *arguments) as (port, _):
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused"), port


def ask(api: Any, question: str, **settings: Any) -> str:
    messages = [{"role": "user", "content": question}]
    chunks = api.chat.completions.create(model="m", messages=messages, stream=True, **settings)
    return "".join(chunk.choices[0].delta.content for chunk in chunks)


def greedy_answers(tindra: str, *arguments: object) -> list[str]:
    with client(tindra, *arguments) as (api, _):
        return [ask(api, question, max_tokens=64, temperature=0) for question in QUESTIONS]


def transformers_answers(repository: str) -> Iterator[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype="float32")
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        whole = model.generate(**ids, do_sample=False, max_new_tokens=64)
        yield tokenizer.decode(whole[0, ids["input_ids"].shape[1] :], skip_special_tokens=True)


def random_schema(dice: random.Random, depth: int = 0) -> dict[str, Any]:
    properties = {name: FIELDS[name] for name in dice.sample(sorted(FIELDS), dice.randint(1, 3))}
    if depth < 2 and dice.random() < 0.4:
        properties["friend"] = random_schema(dice, depth + 1)
    required = [name for name in properties if dice.random() < 0.8]
    closed = {"type": "object", "additionalProperties": False}
    return {**closed, "properties": properties, "required": required}


def check_schemas(api: Any, count: int) -> None:
    dice = random.Random(0)
    for seed in range(count):
        schema = random_schema(dice)
        wanted = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}
        text = ask(api, "Describe a pet in JSON.", response_format=wanted, temperature=1, seed=seed)
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def urgent_p99s(port: int, seconds: int) -> tuple[float, float]:
    """In milliseconds: alone, and beside eight streams."""
    embedding = {"model": "e", "input": "Where does the cat sleep at night?", "priority": 1}
    urgent = wire.post("/v1/embeddings", json.dumps(embedding).encode())
    story = {"model": "m", "prompt": "Once", "max_tokens": 200, "min_tokens": 200}
    bulk = wire.post("/v1/completions", json.dumps(story).encode())
    idle = latencies(port, urgent, seconds, 0.02)
    with wire.load(port, bulk, 8, seconds + 1):
        loaded = latencies(port, urgent, seconds, 0.02)
    return float(np.percentile(idle, 99)), float(np.percentile(loaded, 99))


@contextlib.contextmanager
def worker(tindra: str) -> Iterator[str]:
    command = [tindra, "worker", "--listen", "127.0.0.1:0", "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield "--remote=" + process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tindra")
    parser.add_argument("models", type=Path, help="what ../zoo/language.py has built")
    parser.add_argument("--seconds", type=int, default=10)
    args = parser.parse_args()

    expected = list(transformers_answers("HuggingFaceTB/SmolLM2-135M-Instruct"))
    for name in ("smol135-genai-fp32", "smol135-optimum"):
        assert greedy_answers(args.tindra, f"m={args.models / name}") == expected, name
    print("the float exports answer as transformers does")

    model = f"m={args.models / 'smol135-genai-int4'}"
    with worker(args.tindra) as first, worker(args.tindra) as second:
        remote = greedy_answers(args.tindra, model, first, second, "--balance")
    assert remote == greedy_answers(args.tindra, model)
    print("two workers give the same text")

    embedder = ["e=hf:Xenova/all-MiniLM-L6-v2", "--pooling", "mean"]
    with client(args.tindra, model, *embedder) as (api, port):
        check_schemas(api, 100)
        print("100 answers fit their schemas")
        idle, loaded = urgent_p99s(port, args.seconds)
        print(f"urgent p99: {idle:.2f} ms idle, {loaded:.2f} ms beside eight streams")


if __name__ == "__main__":
    main()

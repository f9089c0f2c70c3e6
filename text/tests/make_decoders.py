"""Writes `decoders`: a tiny random Llama as two exporters give it, and transformers' answers.

It needs what `benches/zoo/language.py` does. Usage: `python make_decoders.py OPTIMUM_PATH`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

DECODERS = Path(__file__).parent / "decoders"
SPECIAL = ["<|start|>", "<|end|>"]
TEMPLATE = """\
{% for message in messages %}
    {% if message.role == 'system' and not loop.first %}
        {{- raise_exception('The system speaks first.') }}
    {% endif %}
{{ bos_token + message.role }}: {{ message.content.strip() + eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}assistant: {% endif %}
"""
CHAT = [
    {"role": "system", "content": "Be brief. "},
    {"role": "user", "content": "Wie heißt 猫?"},
]
PROMPTS = ["A", "The cat sleeps in the sun.", "Zürich, 猫 and more. " * 13]


def save_checkpoint(folder: Path) -> dict[str, object]:
    """Each byte is a token, so that characters are split. Returns what is expected."""
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token=SPECIAL[0], eos_token=SPECIAL[1]
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=400,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=1,
    )
    model = LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)

    answers = []
    for text in PROMPTS:
        prompt = tokenizer(text, return_tensors="pt").input_ids
        whole = model.generate(prompt, do_sample=False, min_new_tokens=64, max_new_tokens=64)
        answers.append({"prompt": text, "tokens": whole[0, prompt.shape[1] :].tolist()})
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    return {"answers": answers, "chat": chat}


def keep(source: Path, target: Path, names: list[str]) -> None:
    target.mkdir(parents=True)
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", *names]:
        shutil.copy(source / name, target)
    onnx.save(onnx.load(source / "model.onnx"), target / "model.onnx")


def main() -> None:
    shutil.rmtree(DECODERS, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint, genai, optimum = (Path(scratch, name) for name in ("a", "b", "c"))
        expected = save_checkpoint(checkpoint)
        builder = ["onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu", "-c", scratch]
        paths = ["-i", str(checkpoint), "-o", str(genai), "--extra_options", "hf_token=false"]
        subprocess.run([sys.executable, "-m", *builder, *paths], check=True)
        keep(genai, DECODERS / "genai", ["genai_config.json"])

        # The exporter's older transformers does not know the newer one's class of tokenizers.
        settings = checkpoint / "tokenizer_config.json"
        settings.write_text(
            settings.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast")
        )
        exporter = ["optimum.exporters.onnx", "--task", "text-generation-with-past"]
        command = [sys.executable, "-m", *exporter, "-m", str(checkpoint), str(optimum)]
        subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": sys.argv[1]})
        keep(optimum, DECODERS / "optimum", ["config.json", "generation_config.json"])
    (DECODERS / "expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()

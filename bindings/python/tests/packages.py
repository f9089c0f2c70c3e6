#!/usr/bin/env python3
"""Checks that packages written for onnxruntime give its results on Tindra.

The environment must lack onnxruntime. The reference runs in a child, which finds it in REFERENCE,
a folder made by `pip install --target`. piper and fastembed download their models.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np


def magika():
    from magika import Magika

    root = Path(__file__).parents[3]
    names = ["Cargo.toml", "README.md", "cli/src/lib.rs", ".ci/run", "examples/digits/train.py"]
    results = Magika().identify_paths([root / name for name in names])
    return [str(result.dl.label) for result in results], [result.score for result in results]


def rapidocr():
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    image = Image.new("RGB", (640, 200), "white")
    font = ImageFont.load_default(36)
    ImageDraw.Draw(image).text(
        (20, 30), "Platform 9 at 14:05\nMind the gap", "black", font, spacing=30
    )
    result = RapidOCR()(np.array(image))
    return [result.txts, result.boxes.tolist()], result.scores


def silero_vad():
    import torch
    from silero_vad import load_silero_vad

    # A hum that swells and changes its pitch, somewhat as a voice does.
    time = np.arange(48000) / 16000
    phase = 2 * np.pi * np.cumsum(120 + 30 * np.sin(5 * time)) / 16000
    hum = sum(np.sin(k * phase) / (1 + abs(k - 5)) for k in range(1, 25)) * np.sin(4 * time) ** 2
    audio = torch.tensor(hum / 10, dtype=torch.float32)
    models = [load_silero_vad(onnx=True, opset_version=opset) for opset in (15, 16)]
    return [], [model.audio_forward(audio, 16000)[0].tolist() for model in models]


def piper():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [hf_hub_download("rhasspy/piper-voices", name + suffix) for suffix in ("", ".json")]
    # The engines would draw different noise.
    settings = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    [chunk] = PiperVoice.load(*files).synthesize("The train leaves at noon.", settings)
    return [len(chunk.audio_float_array)], chunk.audio_float_array.tolist()


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    embeddings = TextEmbedding(name).embed(["A cat sleeps.", "Eine Katze schläft auf dem Sofa."])
    return [], [embedding.tolist() for embedding in embeddings]


# Each gives what must be equal, and numbers that must be close.
PACKAGES = {run.__name__: run for run in (magika, rapidocr, silero_vad, piper, fastembed)}


def results(names):
    return json.dumps({name: PACKAGES[name]() for name in names})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference")
    parser.add_argument("packages", nargs="+", choices=PACKAGES)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return print(results(args.packages))

    environment = {**os.environ, "PYTHONPATH": args.reference, "ORT_DISABLE_TELEMETRY": "1"}
    child = [sys.executable, *sys.argv, "--child"]
    expected = json.loads(subprocess.check_output(child, env=environment).splitlines()[-1])

    import tindra

    assert importlib.util.find_spec("onnxruntime") is None
    tindra.replace_onnxruntime()
    for name, (exact, close) in json.loads(results(args.packages)).items():
        assert exact == expected[name][0], (name, exact, expected[name][0])
        np.testing.assert_allclose(close, expected[name][1], rtol=0, atol=1e-3, err_msg=name)
        difference = np.abs(np.subtract(close, expected[name][1])).max()
        print(f"{name} matches: {exact}, and numbers within {difference:.1e}")


if __name__ == "__main__":
    main()

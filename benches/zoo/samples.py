"""Real photographs and text to calibrate a quantizer on, and others to score it on.

The photographs come with scikit-image (public domain or CC0) and scikit-learn (CC BY 2.0: "china"
by danielbuechele, "flower" by vultilion). The text is from Python's language reference (PSF
licence) and from the descriptions of scikit-learn's data sets (BSD 3-clause)."""

import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

import numpy as np
import sklearn.datasets
import transformers
from skimage import color, data, transform

Feeds = dict[str, np.ndarray]
Purpose = Literal["calibration", "scoring"]

COUNT = 32
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PHOTOGRAPHS: dict[Purpose, list[str]] = {
    "calibration": [
        "astronaut",
        "china",
        "coffee",
        "coins",
        "grass",
        "immunohistochemistry",
        "moon",
        "motorcycle",
    ],
    "scoring": [
        "brick",
        "camera",
        "chelsea",
        "flower",
        "gravel",
        "hubble_deep_field",
        "retina",
        "rocket",
    ],
}


def photograph(name: str) -> np.ndarray:
    if name in ("china", "flower"):
        return sklearn.datasets.load_sample_image(f"{name}.jpg")
    pixels = data.stereo_motorcycle()[0] if name == "motorcycle" else getattr(data, name)()
    return color.gray2rgb(pixels) if pixels.ndim == 2 else pixels


def images(purpose: Purpose) -> list[Feeds]:
    """Normalised 224x224 crops. No photograph serves both purposes."""
    random = np.random.default_rng(0)
    sources = [photograph(name) for name in PHOTOGRAPHS[purpose]]
    samples = []
    for number in range(COUNT):
        source = sources[number % len(sources)]
        side = int(min(source.shape[:2]) * random.uniform(0.5, 1))
        top, left = (random.integers(size - side + 1) for size in source.shape[:2])
        crop = transform.resize(source[top : top + side, left : left + side], (224, 224))
        samples.append(
            {
                "image": ((crop - IMAGENET[0]) / IMAGENET[1])
                .transpose(2, 0, 1)[None]
                .astype(np.float32)
            }
        )
    return samples


def paragraphs(purpose: Purpose) -> list[Feeds]:
    """Padded paragraphs, as MiniLM's tokens. No paragraph serves both purposes."""
    descriptions = (Path(sklearn.datasets.__file__).parent / "descr").glob("*.rst")
    pages = [*topics.values(), *(page.read_text() for page in descriptions)]
    blocks = {" ".join(block.split()) for page in pages for block in page.split("\n\n")}
    prose = sorted(
        block for block in blocks if re.fullmatch(r"[A-Z][\w ,.;:()'’\"-]{60,}\.", block)
    )
    np.random.default_rng(0).shuffle(prose)
    chosen = prose[purpose == "scoring" :: 2]
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    # ONNX Runtime's histograms take only samples of one shape.
    rows = (
        tokenizer([text], padding="max_length", truncation=True, max_length=64)
        for text in chosen[:COUNT]
    )
    return [{name: np.asarray(ids, np.int64) for name, ids in row.items()} for row in rows]

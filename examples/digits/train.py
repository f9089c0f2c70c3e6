#!/usr/bin/env python3
"""Trains digits.onnx, and writes seven.npy, a digit that it was not trained on.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C.
Kaynak (UCI Machine Learning Repository, CC BY 4.0): 1,797 images of 8 by 8 pixels from 0 to 16."""

from pathlib import Path

import numpy as np
import onnx
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

HERE = Path(__file__).parent
EPOCHS, BATCH_SIZE = 40, 64


class Classifier(nn.Module):
    """Takes images with pixels from 0 to 1, and gives the likeliest digit and each digit's
    probability."""

    def __init__(self) -> None:
        super().__init__()
        self.logits = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
            nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * 4 * 4, 10),
        )  # fmt: skip

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self.logits(image)
        return logits.argmax(1), logits.softmax(1)


def train(images: torch.Tensor, labels: torch.Tensor) -> Classifier:
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.logits(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model.eval()


def export(model: Classifier, images: torch.Tensor) -> None:
    program = torch.onnx.export(
        model, (images,), input_names=["image"], output_names=["digit", "probabilities"],
        dynamic_shapes=({0: torch.export.Dim("batch")},), dynamo=True, verbose=False,
    )  # fmt: skip
    proto = program.model_proto
    graph = proto.graph
    # The exporter's notes hold stack traces, with paths.
    for item in (
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    ):
        item.ClearField("metadata_props")
    proto.doc_string = (
        "Classifies 8 by 8 handwritten digits. Data: E. Alpaydin and C. Kaynak, CC BY 4.0."
    )
    onnx.save(proto, HERE / "digits.onnx")


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    pixels = (digits.images[:, None] / 16).astype(np.float32)
    parts = train_test_split(
        pixels, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    images, held_out, labels, answers = map(torch.from_numpy, parts)
    model = train(images, labels)
    print(
        f"{int((model(held_out)[0] == answers).sum())} of {len(answers)} held-out digits are right"
    )
    export(model, held_out[:2])
    np.save(HERE / "seven.npy", held_out[answers == 7][:1].numpy())


if __name__ == "__main__":
    main()

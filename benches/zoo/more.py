#!/usr/bin/env python3
"""Builds more real networks, from other families and exporters.

    more.py OUT [NAME ...]

The layout and the tolerances are those of build.py.
"""

from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
import transformers
from build import BATCH, PROSE, Builder, Positional, export, main, photos
from samples import IMAGENET, Feeds


def trace(
    module: Any, path: Path, feeds: Feeds, outputs: list[str], axes: dict[str, Any], opset: int
) -> None:
    """Exports through TorchScript, as most files on the hubs were."""
    args = tuple(torch.from_numpy(value) for value in feeds.values())
    torch.onnx.export(
        module.eval(), args, path, input_names=list(feeds), output_names=outputs,
        dynamic_axes=axes, opset_version=opset, dynamo=False,
    )  # fmt: skip


def wav2vec2(path: Path) -> list[Feeds]:
    def chirp(samples: int) -> Feeds:
        time = np.arange(samples) / 16000
        return {"audio": np.sin(2 * np.pi * (200 + 300 * time) * time).astype(np.float32)[None]}

    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    sets = [chirp(16000), chirp(9001)]
    axes = {"audio": {0: "batch", 1: "samples"}}
    trace(Positional(model, lambda m, x: m(x).logits), path, sets[0], ["logits"], axes, opset=14)
    return sets


def detr(path: Path) -> list[Feeds]:
    model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    images = photos(3, *IMAGENET)
    sets = [{"image": images[:1]}, {"image": images[1:, :, :160, :200].copy()}]
    axes = {"image": {0: "batch", 2: "height", 3: "width"}}
    trace(
        Positional(model, lambda m, x: m(x).to_tuple()[:2]),
        path,
        sets[1],
        ["logits", "boxes"],
        axes,
        opset=17,
    )
    return sets


def t5(path: Path) -> list[Feeds]:
    """The encoder and the decoder in one graph, without a cache."""
    repo = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)

    def feeds(lengths: list[int], decoded: int) -> Feeds:
        rows = tokenizer.pad([tokenizer(PROSE * 4, truncation=True, max_length=n) for n in lengths])
        ids, mask = (np.asarray(rows[key], np.int64) for key in ("input_ids", "attention_mask"))
        return {
            "input_ids": ids,
            "attention_mask": mask,
            "decoder_input_ids": ids[:, :decoded].copy(),
        }

    sets = [feeds([48], 8), feeds([9, 21], 5)]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(repo, attn_implementation="eager")
    module = Positional(
        model, lambda m, *x: m(**dict(zip(sets[0], x, strict=True)), use_cache=False).logits
    )
    source, target = (
        {0: BATCH, 1: torch.export.Dim(name, max=512)} for name in ("source", "target")
    )
    export(module, path, sets[1], ["logits"], ((source, source, target),))
    return sets


class Tagger(torch.nn.Module):
    """Two bidirectional LSTM layers and a GRU over bytes. Its weights are random."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(256, 64)
        self.lstm = torch.nn.LSTM(64, 128, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = torch.nn.GRU(256, 96, batch_first=True)
        self.tag = torch.nn.Linear(96, 17)

    def forward(self, text: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        steps, state = self.gru(self.lstm(self.embed(text))[0])
        return self.tag(steps), state


def lstm_tagger(path: Path) -> list[Feeds]:
    text = np.frombuffer(PROSE.encode(), np.uint8).astype(np.int64)
    sets = [{"text": text[None]}, {"text": text[:60].reshape(3, 20)}]
    trace(Tagger(), path, sets[0], ["tags", "state"], {"text": {0: "batch", 1: "length"}}, opset=13)
    return sets


def convnext(path: Path) -> list[Feeds]:
    """Its weights are random, with layer scales of 1 so that every block counts."""
    model = timm.create_model("convnext_tiny", pretrained=False, ls_init_value=1.0)
    images = photos(3, *IMAGENET)
    trace(model, path, {"image": images[:1]}, ["logits"], {"image": {0: "batch"}}, opset=12)
    return [{"image": images[:1]}, {"image": images[1:]}]


def faster_rcnn(path: Path) -> list[Feeds]:
    """torchvision's detector, whose proposals and detections have sizes that depend on data.

    Its weights are random, but for the ResNet-50 under it. The heads are scaled up so that scores
    differ by more than rounding, as a trained model's do.
    """
    model = torchvision.models.detection.fasterrcnn_resnet50_fpn(
        weights=None, weights_backbone=None, min_size=480, max_size=640, rpn_post_nms_top_n_test=300
    )
    backbone = timm.create_model("resnet50.a1_in1k", pretrained=True)
    model.backbone.body.load_state_dict(backbone.state_dict(), strict=False)
    with torch.no_grad():
        model.rpn.head.cls_logits.weight *= 4
        model.roi_heads.box_predictor.cls_score.weight *= 8
    images = photos(3, (0.0,) * 3, (1.0,) * 3)
    sets = [{"image": images[0]}, {"image": images[2, :, :168].copy()}]
    module = Positional(model, lambda m, x: tuple(m([x])[0].values()))
    axes = {"image": {1: "height", 2: "width"}}
    trace(module, path, sets[0], ["boxes", "labels", "scores"], axes, opset=17)
    return sets


MORE: dict[str, Builder] = {
    "lstm-tagger": lstm_tagger,
    "convnext-tiny": convnext,
    "wav2vec2": wav2vec2,
    "t5-small": t5,
    "detr": detr,
    "faster-rcnn": faster_rcnn,
}

if __name__ == "__main__":
    main(MORE)

#!/usr/bin/env python3
"""Times `tindra serve` with no settings: against Tindra in process, and against Triton."""

import argparse
import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import triton_peer
import wire


def throughput(port: int, request: bytes, seconds: int) -> float:
    with wire.load(port, request, 16, seconds) as report:
        pass
    return wire.rate(report)


def latencies(port: int, request: bytes, seconds: float, pause: float = 0) -> list[float]:
    """In milliseconds, for one client."""
    times = []
    with contextlib.closing(wire.Connection(port)) as connection:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            start = time.perf_counter()
            status, body = connection.call(request)
            times.append((time.perf_counter() - start) * 1e3)
            assert status == 200, body
            if pause:
                time.sleep(pause)
    return times


def in_process(tindra: str, model: Path, tensors: wire.Tensors, rows: int, threads: int) -> float:
    """The median milliseconds of a batch of so many rows."""
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "test_data_set_0")
        data.mkdir()
        Path(folder, "model.onnx").symlink_to(model.resolve())
        for number, (name, array) in enumerate(tensors.items()):
            tensor = onnx.numpy_helper.from_array(np.repeat(array, rows, axis=0), name)
            (data / f"input_{number}.pb").write_bytes(tensor.SerializeToString())
        flags = ["--json", "--seconds", "1", "--threads", str(threads)]
        output = subprocess.check_output([tindra, "bench", folder, *flags])
    return float(json.loads(output)["median_ms"])


def best_batch(tindra: str, model: Path, tensors: wire.Tensors, cores: int) -> float:
    """The most rows a second in process. One thread counts as if every core did as well."""
    return max(
        rows * 1e3 / in_process(tindra, model, tensors, rows, threads) * cores / threads
        for rows in [4, 16, 64]
        for threads in {1, cores}
    )


def measure(args: argparse.Namespace, port: int) -> Iterator[tuple[str, float]]:
    """One round."""
    minilm = args.zoo / "minilm-short/model.onnx"
    tokens = wire.case_inputs(minilm.parent)
    digits = wire.DIGITS / "digits.onnx"
    image = {"image": np.load(wire.DIGITS / "seven.npy")}
    for name, model, tensors in [("minilm", minilm, tokens), ("digits", digits, image)]:
        request = wire.infer(name, tensors)
        # The machine's speed drifts, so the two take turns, and each pair gives one difference.
        for _ in range(4):
            served = statistics.median(latencies(port, request, 1))
            local = in_process(args.tindra, model, tensors, 1, args.cores)
            yield f"{name}: one client, ms", served
            yield f"{name}: beyond in process, ms", served - local
        requests = {"binary": request, "JSON": wire.infer(name, tensors, binary=False)}
        if name == "minilm":
            yield "minilm: best batch, rows/s", best_batch(args.tindra, model, tensors, args.cores)
            del requests["JSON"]
        for form, request in requests.items():
            yield f"{name}: Tindra, {form}, /s", throughput(port, request, args.seconds)
        for setup in triton_peer.setups(args.cores) if args.triton else []:
            with triton_peer.serve(args.triton, name, model, setup) as other:
                for form, request in requests.items():
                    throughput(other, request, 1)
                    yield (
                        f"{name}: Triton {setup}, {form}, /s",
                        throughput(other, request, args.seconds),
                    )

    urgent = wire.infer("minilm", tokens, priority=1)
    bulk = wire.infer("resnet50", wire.case_inputs(args.zoo / "resnet50"))
    yield "urgent p99 idle, ms", float(np.percentile(latencies(port, urgent, 6, 0.01), 99))
    with wire.load(port, bulk, 8, 7) as report:
        time.sleep(0.5)
        times = latencies(port, urgent, 6, 0.01)
    yield "urgent p99 beside bulk, ms", float(np.percentile(times, 99))
    yield "bulk, /s", wire.rate(report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tindra", help="the program")
    parser.add_argument("zoo", type=Path, help="a folder with minilm-short and resnet50")
    parser.add_argument("--triton", type=Path, help="a virtual environment with nvidia-pytriton")
    parser.add_argument("--cores", type=int, default=2, help="how many the machine has")
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    models = [f"minilm={args.zoo}/minilm-short", args.zoo / "resnet50", wire.DIGITS / "digits.onnx"]
    results: dict[str, list[float]] = {}
    with wire.serve(args.tindra, *models) as (port, _):
        for _ in range(args.rounds):
            for name, value in measure(args, port):
                results.setdefault(name, []).append(value)
    for name, values in results.items():
        rounds = " ".join(f"{value:.4g}" for value in values)
        print(f"{name:66} {statistics.median(values):9.5g}   ({rounds})")


if __name__ == "__main__":
    main()

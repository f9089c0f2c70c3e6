#!/usr/bin/env python3
"""Races Tindra's Python package against onnxruntime, in turns in one process, on cases in ONNX's
test-data layout."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

import tindra


def load(engine: Any, case: Path, threads: int) -> Any:
    options = engine.SessionOptions()
    options.intra_op_num_threads = threads
    return engine.InferenceSession(case / "model.onnx", options)


def median_time(session: Any, feeds: dict[str, Any], seconds: float) -> float:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    # onnxruntime's threads spin for a while, and would slow the next turn.
    time.sleep(0.1)
    return statistics.median(times)


def race(case: Path, threads: int, seconds: float) -> list[float]:
    sessions = [load(engine, case, threads) for engine in (tindra, onnxruntime)]
    feeds = {}
    for index, port in enumerate(sessions[1].get_inputs()):
        tensor = onnx.load_tensor(case / f"test_data_set_0/input_{index}.pb")
        feeds[port.name] = onnx.numpy_helper.to_array(tensor)
    rounds = [[median_time(session, feeds, seconds) for session in sessions] for _ in range(2)]
    return [min(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=0.5, help="for each turn")
    args = parser.parse_args()

    ratios = []
    for case in args.cases:
        for threads in args.threads:
            ours, theirs = race(case, threads, args.seconds)
            ratios.append(ours / theirs)
            times = f"{ours * 1e3:10.4f} ms {theirs * 1e3:10.4f} ms"
            print(f"{case.name:24} {threads} {times} {ratios[-1]:5.2f}", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()

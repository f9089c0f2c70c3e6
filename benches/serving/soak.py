#!/usr/bin/env python3
"""Sends a server a million requests, among disconnects, reloads and malformed bodies. Each must get
its own answer, and the server's memory must stay flat."""

import argparse
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import onnx
import wire

CLIENTS = 32
RELOAD_EVERY = 20_000


def write_model(repository: Path, version: int) -> None:
    """`y = x + version`, with 20 MB of weights whose leak would show."""
    text = """<ir_version: 8, opset_import: ["" : 17]>
        add (int64[rows, 1] x) => (int64[rows, 1] y) {
            place = Mod(x, length)
            version = Gather(table, place)
            y = Add(x, version)
        }"""
    model = onnx.parser.parse_model(text)
    table = np.full(2_500_000, version)
    for name, array in [("table", table), ("length", np.array(len(table)))]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    (repository / f"add/{version}").mkdir(parents=True)
    onnx.save(model, repository / f"add/{version}/model.onnx")


def request(number: int, dice: random.Random) -> tuple[bytes, bool]:
    """A request, and whether it is good."""
    tensor = f'{{"name":"x","shape":[1,1],"datatype":"INT64","data":[{number}]}}'
    body = f'{{"id":"{number}","parameters":{{"priority":{number % 4}}},"inputs":[{tensor}]}}'
    is_good = dice.random() > 0.05
    sent = body if is_good else body[: dice.randrange(len(body))]
    return wire.post("/v2/models/add/infer", sent.encode()), is_good


def resident_megabytes(process: int) -> float:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * 4096 / 1e6


def soak(repository: Path, port: int, process: int, total: int) -> None:
    dice = random.Random(0)
    connections = [wire.Connection(port) for _ in range(CLIENTS)]
    memory = []
    for first in range(0, total, CLIENTS):
        if first % RELOAD_EVERY == 0:
            memory.append(resident_megabytes(process))
            write_model(repository, len(memory) + 1)

        awaited = []
        for position, connection in enumerate(connections):
            sent, is_good = request(first + position, dice)
            if dice.random() < 0.02:
                # It leaves halfway through its request, or before the answer.
                connection.socket.sendall(sent[: dice.choice([len(sent), len(sent) - 9])])
                connection.close()
                connections[position] = wire.Connection(port)
            else:
                connection.socket.sendall(sent)
                awaited.append((connection, first + position, is_good))
        for connection, number, is_good in awaited:
            status, body = connection.receive()
            assert status == (200 if is_good else 400), body
            if is_good:
                answer = json.loads(body)
                assert answer["id"] == str(number)
                assert answer["outputs"][0]["data"] == [number + int(answer["model_version"])]

    # A sample may fall within a reload, when two versions are there.
    quarter = len(memory) // 4
    early, late = min(memory[quarter : 2 * quarter]), min(memory[-quarter:])
    print(f"last version {answer['model_version']}; {early:.1f} MB early, {late:.1f} MB late")
    assert late < early + 5, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tindra", help="the program")
    parser.add_argument("--requests", type=int, default=1_000_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), 1)
        with wire.serve(args.tindra, folder, "--poll-seconds", 0.1) as (port, process):
            soak(Path(folder), port, process, args.requests)


if __name__ == "__main__":
    main()

"""Loads an ONNX model on a Tindra worker and runs it, with stubs generated from worker.proto.

    pip install grpcio grpcio-tools numpy
    python client.py 127.0.0.1:7100 digits.onnx seven.npy

The arrays are the model's inputs, in order. For a worker with a token, set TINDRA_TOKEN and pass
--tls-ca."""

import argparse
import itertools
import math
import os
import queue
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

# This generates the stubs as the script starts. `python -m grpc_tools.protoc` writes the same to
# files.
sys.path.append(str(Path(__file__).resolve().parent.parent / "proto"))
pb: Any
services: Any
pb, services = grpc.protos_and_services("tindra/worker/v1/worker.proto")

CHUNK = 256 * 1024
DTYPES: dict[int, np.dtype[Any]] = {
    pb.ElementType.Value(name): np.dtype(code)
    for name, code in {
        "F16": "<f2", "F32": "<f4", "F64": "<f8", "BOOL": "?",
        "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8",
        "U8": "u1", "U16": "<u2", "U32": "<u4", "U64": "<u8",
    }.items()
}  # fmt: skip
ELEMENT_TYPES = {dtype: number for number, dtype in DTYPES.items()}


class WorkerError(Exception):
    """The worker refused or failed a request. The session goes on."""


class Session:
    """One stream to a worker's first device, with one request at a time."""

    def __init__(self, channel: grpc.Channel, token: str | None) -> None:
        self._requests: queue.Queue[Any] = queue.Queue()
        self._ids = itertools.count(1)
        metadata = [("authorization", f"Bearer {token}")] if token else []
        self._replies = services.WorkerStub(channel).Session(
            iter(self._requests.get, None), metadata=metadata
        )
        self._ask([], open=pb.Open(device=0))

    def close(self) -> None:
        """Ends the session, which frees its programs."""
        self._requests.put(None)

    def load(self, onnx: bytes) -> Any:
        """Takes a model that holds its weights, and gives its `Loaded` message."""
        return self._ask([onnx], load=pb.Load(model=pb.Model(onnx_size=len(onnx)))).loaded

    def run(self, program: int, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Runs a program whose inputs and outputs are tensors."""
        tensors = [
            pb.Tensor(element_type=ELEMENT_TYPES[array.dtype], shape=array.shape)
            for array in arrays
        ]
        run = pb.Run(program=program, inputs=[pb.Value(tensor=tensor) for tensor in tensors])
        ran = self._ask([array.tobytes() for array in arrays], run=run).ran
        return [self._receive(output.tensor) for output in ran.outputs]

    def _ask(self, later: Sequence[bytes], **kind: Any) -> Any:
        """Sends a request, and then in chunks the bytes that it left out."""
        number = next(self._ids)
        self._requests.put(pb.Request(id=number, **kind))
        for data in later:
            for start in range(0, len(data), CHUNK):
                self._requests.put(pb.Request(id=number, chunk=data[start : start + CHUNK]))
        return self._next_reply()

    def _next_reply(self) -> Any:
        reply = next(reply for reply in self._replies if not reply.HasField("draining"))
        if reply.HasField("failure"):
            raise WorkerError(reply.failure.message)
        return reply

    def _receive(self, tensor: Any) -> NDArray[Any]:
        dtype, data = DTYPES[tensor.element_type], bytearray(tensor.data)
        while len(data) < math.prod(tensor.shape) * dtype.itemsize:
            data += self._next_reply().chunk
        return np.frombuffer(data, dtype).reshape(tensor.shape)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("address", metavar="HOST:PORT")
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs", type=Path, nargs="*", metavar="INPUT.npy")
    parser.add_argument(
        "--tls-ca", type=Path, metavar="FILE.pem", help="use TLS, and trust these certificates"
    )
    parser.add_argument("--out", type=Path, metavar="FILE.npz", help="save the outputs")
    args = parser.parse_args()

    if args.tls_ca:
        channel = grpc.secure_channel(
            args.address, grpc.ssl_channel_credentials(args.tls_ca.read_bytes())
        )
    else:
        channel = grpc.insecure_channel(args.address)
    with channel:
        session = Session(channel, os.environ.get("TINDRA_TOKEN") if args.tls_ca else None)
        try:
            loaded = session.load(args.model.read_bytes())
            arrays = session.run(loaded.program, [np.load(path) for path in args.inputs])
        finally:
            session.close()
    outputs: dict[str, Any] = {
        port.name: array for port, array in zip(loaded.outputs, arrays, strict=True)
    }
    for name, array in outputs.items():
        print(f"{name!r}: {array.dtype}{list(array.shape)}\n{array}")
    if args.out:
        np.savez(args.out, **outputs)


if __name__ == "__main__":
    main()

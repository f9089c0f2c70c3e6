"""What the scripts share: starting a server, and a lean HTTP client."""

import contextlib
import json
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

DIGITS = Path(__file__).parents[2] / "examples/digits"
DATATYPES = {"float32": "FP32", "int64": "INT64"}
Tensors = Mapping[str, Any]


@contextlib.contextmanager
def serve(tindra: str, *arguments: object, port: int = 0) -> Iterator[tuple[int, int]]:
    """Gives the port and the process's id."""
    command = [tindra, "serve", *map(str, arguments), "--listen", f"127.0.0.1:{port}"]
    with subprocess.Popen([*command, "--log-level", "off"], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield int(process.stdout.readline().rsplit(b":", 1)[1]), process.pid
        finally:
            process.terminate()
    assert process.returncode == 0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def case_inputs(case: Path) -> Tensors:
    files = sorted(case.glob("test_data_set_0/input_*.pb"))
    tensors = [onnx.load_tensor(str(file)) for file in files]
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}


def post(path: str, body: bytes, headers: str = "") -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def infer(model: str, tensors: Tensors, *, binary: bool = True, **parameters: int) -> bytes:
    """A whole request, as tritonclient would send it."""
    inputs = []
    for name, array in tensors.items():
        described = {"name": name, "shape": array.shape, "datatype": DATATYPES[array.dtype.name]}
        size = {"parameters": {"binary_data_size": array.nbytes}}
        inputs.append(described | (size if binary else {"data": array.ravel().tolist()}))
    request = {"inputs": inputs, "parameters": {"binary_data_output": binary, **parameters}}
    text = json.dumps(request).encode()
    path = f"/v2/models/{model}/infer"
    if not binary:
        return post(path, text)
    data = b"".join(np.ascontiguousarray(array).tobytes() for array in tensors.values())
    return post(path, text + data, f"Inference-Header-Content-Length: {len(text)}\r\n")


class Connection:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = self.socket.makefile("rb")

    def receive(self) -> tuple[int, bytes]:
        status = int(self.reader.readline().split()[1])
        length = 0
        while (line := self.reader.readline()).strip():
            if line.lower().startswith(b"content-length:"):
                length = int(line[15:])
        return status, self.reader.read(length)

    def call(self, request: bytes) -> tuple[int, bytes]:
        self.socket.sendall(request)
        return self.receive()

    def close(self) -> None:
        self.reader.close()
        self.socket.close()


@contextlib.contextmanager
def load(port: int, request: bytes, clients: int, seconds: int) -> Iterator[list[str]]:
    """Has wrk repeat a request meanwhile. Afterwards the list holds its report."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "request").write_bytes(request)
        script = "local bytes = io.open('request', 'rb'):read('*a')\n"
        Path(folder, "load.lua").write_text(script + "request = function() return bytes end\n")
        command = (
            f"wrk -t1 -c{clients} -d{seconds} --timeout 60 -s load.lua http://127.0.0.1:{port}"
        )
        report: list[str] = []
        with subprocess.Popen(command.split(), cwd=folder, stdout=subprocess.PIPE) as wrk:
            yield report
            report.append(wrk.communicate()[0].decode())


def rate(report: list[str]) -> float:
    """The requests a second, of which none may have failed."""
    assert "Non-2xx" not in report[0] and "Socket errors" not in report[0], report[0]
    return float(report[0].split("Requests/sec:")[1].split()[0])

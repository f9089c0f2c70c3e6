"""Starts Triton from NVIDIA's `nvidia-pytriton` wheel. That has no backend for ONNX Runtime, so its
Python backend calls ONNX Runtime, once for each batch."""

import contextlib
import os
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
import wire

BACKEND = """
import sys
sys.path.insert(0, {packages!r})
import numpy as np, onnxruntime, triton_python_backend_utils as triton

class TritonPythonModel:
    def initialize(self, _):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = {threads}
        self.session = onnxruntime.InferenceSession({model!r}, options)
        self.inputs = [port.name for port in self.session.get_inputs()]
        self.outputs = [port.name for port in self.session.get_outputs()]

    def execute(self, requests):
        read = triton.get_input_tensor_by_name
        join = lambda name: np.concatenate([read(r, name).as_numpy() for r in requests])
        feeds = {{name: join(name) for name in self.inputs}}
        results = list(zip(self.outputs, self.session.run(None, feeds)))
        return [
            triton.InferenceResponse([triton.Tensor(n, x[row : row + 1]) for n, x in results])
            for row in range(len(requests))
        ]
"""


class Setup(NamedTuple):
    instances: int
    threads: int


def setups(cores: int) -> list[Setup]:
    return [Setup(1, cores), Setup(cores, 1)]


def configuration(model: Path, instances: int) -> str:
    lines = ['backend: "python"', "max_batch_size: 16", "dynamic_batching {}"]
    lines.append(f"instance_group {{ count: {instances} kind: KIND_CPU }}")
    graph = onnx.load(model, load_external_data=False).graph
    for side, ports in [("input", graph.input), ("output", graph.output)]:
        for port in ports:
            tensor = port.type.tensor_type
            datatype = wire.DATATYPES[onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name]
            dims = [dim.dim_value or -1 for dim in tensor.shape.dim[1:]]
            shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
            lines.append(f'{side} {{ name: "{port.name}" data_type: TYPE_{datatype} {shape} }}')
    return "\n".join(lines)


@contextlib.contextmanager
def serve(environment: Path, name: str, model: Path, setup: Setup) -> Iterator[int]:
    """Gives the port."""
    (packages,) = environment.glob("lib/python*/site-packages")
    home = packages / "pytriton/tritonserver"
    version = packages.parent.name.removeprefix("python")
    variables = os.environ | {
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{packages}/nvidia_pytriton.libs",
    }
    with tempfile.TemporaryDirectory() as scratch:
        repository, backends = Path(scratch, "models"), Path(scratch, "backends")
        folder = Path(repository, name)
        (folder / "1").mkdir(parents=True)
        (folder / "config.pbtxt").write_text(configuration(model, setup.instances))
        backend = BACKEND.format(
            model=str(model.resolve()), threads=setup.threads, packages=str(packages)
        )
        (folder / "1/model.py").write_text(backend)
        shutil.copytree(home / "backends", backends)
        stub = home / f"python_backend_stubs/{version}/triton_python_backend_stub"
        shutil.copy(stub, backends / "python")

        port = wire.free_port()
        command = [f"{home}/bin/tritonserver", f"--backend-directory={backends}"]
        command += [f"--model-repository={repository}", f"--http-port={port}", "--log-info=0"]
        command += ["--http-address=127.0.0.1", "--allow-grpc=0", "--allow-metrics=0"]
        with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as process:
            try:
                while True:
                    assert process.poll() is None, "Triton did not start"
                    with contextlib.suppress(ConnectionRefusedError):
                        wire.Connection(port).close()
                        break
                    time.sleep(0.1)
                yield port
            finally:
                process.terminate()

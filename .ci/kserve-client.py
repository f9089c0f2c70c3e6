"""The part of `serving-clients.py` that uses KServe's client. That cannot share a process with
tritonclient, since both define the protocol's messages.

Usage: kserve-client.py HOST:PORT
"""

import asyncio
import sys
from pathlib import Path
from typing import Any

import kserve
import numpy as np

IMAGES = np.concatenate([np.load(Path(__file__).parent.parent / "examples/digits/seven.npy")] * 3)


async def check_kserve(address: str) -> None:
    def request(binary: bool) -> Any:
        tensor = kserve.InferInput("image", list(IMAGES.shape), "FP32")
        tensor.set_data_from_numpy(IMAGES, binary_data=binary)
        return kserve.InferRequest("digits", [tensor])

    url = f"http://{address}"
    rest = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
    assert await rest.is_server_live(url) and await rest.is_server_ready(url)
    assert await rest.is_model_ready(url, "digits")
    over_grpc = kserve.InferenceGRPCClient(address)
    assert await over_grpc.is_server_ready() and await over_grpc.is_model_ready("digits")
    for binary in [False, True]:
        responses = [
            await rest.infer(url, request(binary), model_name="digits"),
            await over_grpc.infer(request(binary)),
        ]
        for response in responses:
            assert response.get_output_by_name("digit").as_numpy().tolist() == [7] * 3
    await rest.close()
    await over_grpc.close()


if __name__ == "__main__":
    asyncio.run(check_kserve(sys.argv[1]))

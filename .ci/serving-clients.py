"""Drives `tindra serve` with tritonclient, KServe's client and openai, all unmodified.

Usage: serving-clients.py TINDRA
"""

import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import openai
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

ROOT = Path(__file__).parent.parent
DIGITS = ROOT / "examples/digits/digits.onnx"
EMBEDDER = ROOT / "text/tests/folders/embedder"
DECODER = ROOT / "text/tests/decoders/genai"
IMAGES = np.concatenate([np.load(DIGITS.parent / "seven.npy")] * 3)


@contextlib.contextmanager
def server(*flags: str, token: str | None = None) -> Iterator[str]:
    """Gives the address. The server must then end cleanly on SIGTERM."""
    command = [sys.argv[1], "serve", str(DIGITS), str(EMBEDDER), str(DECODER)]
    command += ["--listen", "127.0.0.1:0", "--drain-delay", "0", *flags]
    environment = {"TINDRA_TOKEN": token} if token else {}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=environment) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().removeprefix("listening on ").strip()
        finally:
            process.terminate()
        log = process.communicate(timeout=30)[1]
        assert process.returncode == 0, log
        assert json.loads(log.splitlines()[-1])["message"] == "stopped"


def refused(call: Callable[[], object], message: str) -> None:
    try:
        call()
    except (InferenceServerException, openai.APIStatusError) as error:
        assert message in str(error), error
    else:
        raise AssertionError(f"expected a refusal with {message!r}")


def image_input(api: Any, images: Any = IMAGES, **options: bool) -> list[Any]:
    tensor = api.InferInput("image", list(images.shape), "FP32")
    return [tensor.set_data_from_numpy(images, **options)]


def check_triton(api: Any, address: str) -> None:
    client = api.InferenceServerClient(address)
    as_json = {"as_json": True} if api is triton_grpc else {}
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("digits", "1") and not client.is_model_ready("other")
    assert "statistics" in client.get_server_metadata(**as_json)["extensions"]
    assert client.get_model_metadata("digits", **as_json)["inputs"][0]["datatype"] == "FP32"
    config = client.get_model_config("digits", **as_json)
    assert config.get("config", config)["input"][0]["data_type"] == "TYPE_FP32"

    result = client.infer("digits", image_input(api), request_id="é", priority=1, timeout=10**8)
    assert result.as_numpy("digit").tolist() == [7] * 3
    assert result.as_numpy("probabilities").shape == (3, 10)
    best = [api.InferRequestedOutput("probabilities", class_count=2)]
    classes = client.infer("digits", image_input(api), outputs=best).as_numpy("probabilities")
    assert classes.shape == (3, 2) and classes[0, 0].endswith(b":7")

    # This is beyond the default limits of axum and tonic.
    many = image_input(api, np.repeat(IMAGES, 6000, axis=0))
    digit = [api.InferRequestedOutput("digit")]
    option = "compression_algorithm" if api is triton_grpc else "request_compression_algorithm"
    for algorithm in [None, "gzip", "deflate"]:
        result = client.infer("digits", many, outputs=digit, **{option: algorithm})
        assert result.as_numpy("digit").tolist() == [7] * 18000

    refused(lambda: client.infer("digits", many, timeout=1), "deadline")
    refused(lambda: client.infer("digits", image_input(api, IMAGES[0])), "has shape [1, 8, 8]")
    refused(lambda: client.infer("digits", image_input(api), sequence_id=1), "sequence_id")
    statistics = client.get_inference_statistics("digits", **as_json)["model_stats"][0]
    assert int(statistics["inference_stats"]["fail"]["count"]) == 3

    client.unload_model("digits")
    assert not client.is_model_ready("digits")
    assert "UNAVAILABLE" in str(client.get_model_repository_index())
    refused(lambda: client.load_model("digits", config="{}"), "only from the repository")
    client.load_model("digits")
    assert client.is_model_ready("digits")
    client.close()


def check_json_and_streams(address: str) -> None:
    with triton_http.InferenceServerClient(address) as client:
        outputs = [triton_http.InferRequestedOutput("probabilities", binary_data=False)]
        inputs = image_input(triton_http, IMAGES * np.nan, binary_data=False)
        result = client.infer("digits", inputs, outputs=outputs)
        assert np.isnan(result.as_numpy("probabilities")).all()

    answers: queue.Queue[Any] = queue.Queue()
    with triton_grpc.InferenceServerClient(address) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for name in ["digits", "other", "digits"]:
            client.async_stream_infer(name, image_input(triton_grpc))
        first, second, third = (answers.get(timeout=60) for _ in range(3))
        assert first.as_numpy("digit")[0] == third.as_numpy("digit")[0] == 7
        assert "no model named" in str(second)

    with grpc.insecure_channel(address) as channel:
        # An empty request, and the status SERVING.
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


def check_openai(url: str, key: str) -> None:
    expected = json.loads((EMBEDDER / "expected.json").read_text())
    with openai.OpenAI(base_url=f"{url}/v1", api_key=key) as client:
        assert [model.id for model in client.models.list()] == ["embedder", "genai"]
        response = client.embeddings.create(model="embedder", input=expected["texts"])
        vectors = [item.embedding for item in response.data]
        np.testing.assert_allclose(vectors, expected["cases"][-1]["embeddings"], atol=1e-4)
        refused(lambda: client.embeddings.create(model="digits", input="a"), "does not embed")


def check_generation(url: str) -> None:
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        chat = {"model": "genai", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20}
        whole = client.chat.completions.create(**chat)
        with client.chat.completions.stream(**chat, stream_options={"include_usage": True}) as live:
            pieces = [event.delta for event in live if event.type == "content.delta"]
            usage = live.current_completion_snapshot.usage
        assert "".join(pieces) == whole.choices[0].message.content
        assert usage.total_tokens == whole.usage.total_tokens

        schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "é"}}}
        extra = {"response_format": schema}
        chunks = client.completions.create(model="genai", prompt="a", stream=True, extra_body=extra)
        assert json.loads("".join(chunk.choices[0].text for chunk in chunks)) == "é"
        refused(lambda: client.chat.completions.create(**chat, n=2), "not supported")


def check_tls_and_token(folder: Path) -> None:
    certificate, key = str(folder / "cert.pem"), str(folder / "key.pem")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    arguments = [*command.split(), "-out", certificate, "-keyout", key]
    subprocess.run(arguments, check=True, capture_output=True)
    os.environ["SSL_CERT_FILE"] = certificate
    with server("--tls-cert", certificate, "--tls-key", key, token="secret") as address:
        check_openai(f"https://{address}", "secret")
        refused(lambda: check_openai(f"https://{address}", "wrong"), "401")
        with triton_grpc.InferenceServerClient(
            address, ssl=True, root_certificates=certificate
        ) as client:
            inputs = image_input(triton_grpc)
            result = client.infer("digits", inputs, headers={"authorization": "Bearer secret"})
            assert result.as_numpy("digit")[0] == 7
            refused(lambda: client.infer("digits", inputs), "UNAUTHENTICATED")


def main() -> None:
    with server("--allow-loading") as address:
        check_triton(triton_http, address)
        check_triton(triton_grpc, address)
        check_json_and_streams(address)
        subprocess.run([sys.executable, ROOT / ".ci/kserve-client.py", address], check=True)
        check_openai(f"http://{address}", "unused")
        check_generation(f"http://{address}")
    with tempfile.TemporaryDirectory() as folder:
        check_tls_and_token(Path(folder))
    print("all clients passed")


if __name__ == "__main__":
    main()

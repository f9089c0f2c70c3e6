import importlib.metadata

import pytest
from test_session import DIGITS, SEVEN

import tindra


@pytest.fixture
def onnxruntime():
    tindra.replace_onnxruntime()
    return importlib.import_module("onnxruntime")


def test_it_counts_as_installed(onnxruntime):
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    assert importlib.metadata.version("tindra") == tindra.__version__
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("onnxruntime-gpu")


def test_a_binding_is_refused_only_when_it_is_used(onnxruntime):
    binding = onnxruntime.IOBinding(onnxruntime.InferenceSession(DIGITS))
    with pytest.raises(tindra.Unsupported, match="I/O binding"):
        binding.bind_cpu_input("image", SEVEN)


def test_the_quantizer_is_refused_only_when_it_is_used(onnxruntime):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    with pytest.raises(tindra.Unsupported, match="tindra.quantize"):
        quantize_dynamic(DIGITS, "int8.onnx", weight_type=QuantType.QInt8)

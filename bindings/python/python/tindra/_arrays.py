"""The rarer conversions, which the native half leaves to NumPy."""

import importlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import InvalidArgument, Unsupported

DTYPES = {
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "bool": "bool",
    "string": "object",
}
# The types that NumPy lacks, under their names in the package ml_dtypes, as onnx uses them.
EXTENDED_DTYPES = {
    "bf16": "bfloat16",
    "f8e4m3fn": "float8_e4m3fn",
    "f8e4m3fnuz": "float8_e4m3fnuz",
    "f8e5m2": "float8_e5m2",
    "f8e5m2fnuz": "float8_e5m2fnuz",
    "f8e8m0": "float8_e8m0fnu",
    "f4e2m1": "float4_e2m1fn",
    "i4": "int4",
    "i2": "int2",
    "u4": "uint4",
    "u2": "uint2",
}
NARROW_INTEGERS = {"i4", "i2", "u4", "u2"}


def numpy_dtype(name: str) -> Any:
    if name in DTYPES:
        return DTYPES[name]
    try:
        return getattr(importlib.import_module("ml_dtypes"), EXTENDED_DTYPES[name])
    except (ImportError, AttributeError) as error:
        raise Unsupported(f"an array of {name} needs a recent ml_dtypes package") from error


def extended_name(array: NDArray[Any]) -> str:
    """Tindra's name for the array's type, which is none of NumPy's own."""
    for name, dtype in EXTENDED_DTYPES.items():
        if array.dtype.name == dtype:
            return name
    raise InvalidArgument(f"no tensor can hold {array.dtype}")


def pack(array: NDArray[Any], bits: int) -> bytes:
    """ml_dtypes gives each element at least a byte, while tensors pack the narrower ones."""
    if bits >= 8:
        return array.tobytes()
    elements = array.reshape(-1, 1).view(np.uint8)
    low_bits = np.unpackbits(elements, axis=1, count=bits, bitorder="little")
    return np.packbits(low_bits, bitorder="little").tobytes()


def unpack(data: bytearray, name: str, bits: int, shape: list[int]) -> NDArray[Any]:
    elements = np.frombuffer(data, np.uint8)
    if bits < 8:
        all_bits = np.unpackbits(elements, count=math.prod(shape) * bits, bitorder="little")
        elements = np.packbits(all_bits.reshape(-1, bits), axis=1, bitorder="little")
    return elements.view(numpy_dtype(name)).reshape(shape)


def plain(value: Any, expected: str | None) -> NDArray[Any]:
    """A row-major array in this machine's byte order. Only what has no dtype gets that expected."""
    dtype = None if expected is None or hasattr(value, "__array__") else numpy_dtype(expected)
    array = np.asarray(value, dtype, order="C")
    if dtype is not None and expected in NARROW_INTEGERS and not np.array_equal(array, value):
        # ml_dtypes wraps around, where NumPy would refuse.
        raise OverflowError(f"a number does not fit {array.dtype}")
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    return array


def strings(array: NDArray[Any]) -> list[str]:
    """Numbers among objects become text, as they do in onnxruntime."""
    items = array.ravel().tolist()
    return [item.decode() if isinstance(item, bytes) else str(item) for item in items]


def dicts(keys: NDArray[Any], values: NDArray[Any]) -> dict[Any, Any] | list[dict[Any, Any]]:
    """The keys come sorted, as they do in onnxruntime."""
    order = np.argsort(keys, kind="stable")
    names = keys[order].tolist()
    values = values[..., order]
    if values.ndim == 1:
        return dict(zip(names, values.tolist(), strict=True))
    return [dict(zip(names, row, strict=True)) for row in values.tolist()]

"""The rarer conversions, which the native half leaves to NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

DTYPES = {
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "bool": "bool",
    "string": "object",
}


def plain(value: Any, expected: str | None) -> NDArray[Any]:
    """A row-major array in this machine's byte order. Only what has no dtype gets that expected."""
    dtype = None if hasattr(value, "__array__") else DTYPES.get(expected or "")
    array = np.asarray(value, dtype, order="C")
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    return array


def strings(array: NDArray[Any]) -> list[str]:
    """Numbers among objects become text, as they do in onnxruntime."""
    items = array.ravel().tolist()
    return [item.decode() if isinstance(item, bytes) else str(item) for item in items]


def dicts(keys: NDArray[Any], values: NDArray[Any]) -> dict[Any, Any] | list[dict[Any, Any]]:
    names = keys.tolist()
    if values.ndim == 1:
        return dict(zip(names, values.tolist(), strict=True))
    return [dict(zip(names, row, strict=True)) for row in values.tolist()]

"""`onnxruntime.quantization`, for programs that import it but only run models.

Tindra's quantizer has other settings and writes other files, so it does not answer to these names.
"""

from enum import Enum
from typing import NoReturn

from ._errors import Unsupported

ENUMS = {
    "CalibrationMethod": "MinMax Entropy Percentile Distribution",
    "QuantFormat": "QOperator QDQ",
    "QuantType": "QInt8 QUInt8 QFLOAT8E4M3FN QInt16 QUInt16 QInt4 QUInt4",
    "QuantizationMode": "IntegerOps QLinearOps",
}
FUNCTIONS = ("quant_pre_process", "quantize", "quantize_dynamic", "quantize_static")


class CalibrationDataReader:
    """Programs derive their readers from this."""


def refuse(*arguments: object, **keywords: object) -> NoReturn:
    raise Unsupported("Tindra does not have onnxruntime's quantizer; use `tindra.quantize`")


MEMBERS: dict[str, object] = {
    **{name: Enum(name, members, start=0) for name, members in ENUMS.items()},
    **dict.fromkeys(FUNCTIONS, refuse),
    "CalibrationDataReader": CalibrationDataReader,
}

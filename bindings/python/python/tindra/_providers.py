"""onnxruntime's functions about devices and logs."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

CPU = "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


def get_available_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def disable_telemetry_events() -> None:
    """Tindra sends none."""


def set_default_logger_severity(severity: int) -> None:
    """Tindra logs nothing from Python."""


def ignore(*arguments: object, **keywords: object) -> None:
    """For what only concerns onnxruntime's logs or libraries."""


def warn_of_others(providers: Providers | None) -> None:
    """onnxruntime too only warns of a provider that it lacks."""
    if isinstance(providers, str):
        providers = [providers]
    for provider in providers or []:
        name = provider if isinstance(provider, str) else provider[0]
        if name != CPU:
            warnings.warn(f"Tindra has no {name!r}, and uses the CPU", stacklevel=3)

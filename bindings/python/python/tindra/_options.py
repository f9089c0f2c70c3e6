"""onnxruntime's settings. Those that only tune it are kept and have no effect."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from ._errors import Fail, Unsupported
from ._native import is_hint


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, kw_only=True, eq=False)
class SessionOptions:
    """Sessions with the same `intra_op_num_threads` share that many threads. 0 means all."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    profile_file_prefix: str = ""
    # A session refuses these two, since it would not write the files.
    enable_profiling: bool = False
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if not is_hint(key):
            raise Unsupported(f"Tindra does not support the setting {key!r}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise Fail(f"the setting {key!r} has not been given")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """A hint here, since Tindra compiles once for all sizes."""

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """A hint too."""

    def add_initializer(self, name: str, value: object) -> NoReturn:
        raise Unsupported(f"Tindra does not support replacing the weights {name!r}")

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise Unsupported(f"Tindra does not support libraries of operators, such as {path!r}")


@dataclass(slots=True, kw_only=True, eq=False)
class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that use these options."""

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Every such entry tunes onnxruntime's memory or devices, and so is a hint here."""

    def _check(self) -> None:
        if self.terminate:
            raise Fail("the run was stopped, because `terminate` is set")

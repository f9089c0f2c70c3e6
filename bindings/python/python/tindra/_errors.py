"""The exceptions, under onnxruntime's names where it has one."""


class Error(Exception):
    """What all of Tindra's exceptions derive from. A timeout is Python's own `TimeoutError`."""


class Fail(Error):
    """A model failed to load or run, for a reason that has no class of its own."""


class InvalidArgument(Error, ValueError):
    """An input is missing or unknown, or has the wrong type or shape."""


class InvalidGraph(Error):
    """The model breaks a rule of ONNX."""


class InvalidProtobuf(Error):
    """The file is no ONNX model."""


class NoSuchFile(Error, FileNotFoundError):
    """The model's file, or one with its weights, does not exist."""


class Unsupported(Error, NotImplementedError):
    """The model or a setting needs what Tindra lacks."""

"""The `tindra` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's own handler would only take note of Ctrl-C, until the command has ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["tindra", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())

#!/usr/bin/env python3
"""Restarts two replicas in turn behind nginx, under load, and fails if any request does."""

import argparse
import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import wire

RESTARTS = 6
# nginx passes a request on if a replica refuses the connection, but never repeats one that it sent.
CONFIGURATION = """
daemon off; pid nginx.pid; error_log /dev/null; events {{}}
http {{
    access_log off;
    upstream replicas {{
        server 127.0.0.1:{first} max_fails=0;
        server 127.0.0.1:{second} max_fails=0;
        keepalive 16;
    }}
    server {{
        listen 127.0.0.1:{front};
        location / {{
            proxy_pass http://replicas;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
        }}
    }}
}}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tindra", help="the program")
    tindra = parser.parse_args().tindra
    front, *ports = (wire.free_port() for _ in range(3))
    request = wire.infer("digits", {"image": np.load(wire.DIGITS / "seven.npy")})

    with contextlib.ExitStack() as everything:
        replicas = [everything.enter_context(contextlib.ExitStack()) for _ in ports]

        def restart(number: int) -> None:
            replicas[number].close()
            server = wire.serve(tindra, wire.DIGITS / "digits.onnx", port=ports[number])
            replicas[number].enter_context(server)

        restart(0)
        restart(1)
        folder = everything.enter_context(tempfile.TemporaryDirectory())
        configuration = CONFIGURATION.format(front=front, first=ports[0], second=ports[1])
        Path(folder, "nginx.conf").write_text(configuration)
        nginx = subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf"])
        everything.callback(nginx.terminate)
        time.sleep(1)

        with wire.load(front, request, 16, 3 * RESTARTS + 2) as report:
            for turn in range(RESTARTS):
                time.sleep(0.5)
                restart(turn % 2)
    print(f"{wire.rate(report):.0f} requests a second through {RESTARTS} restarts, and none failed")


if __name__ == "__main__":
    main()

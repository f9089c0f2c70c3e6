"""Fails if a crate no longer re-exports a name: reexports.py RELEASED.json CURRENT.json

cargo-semver-checks cannot see items that come from other crates, and those are most of `tindra`.
"""

import json
import sys
from pathlib import Path


def reexports(rustdoc_file: Path) -> set[str]:
    """The path of each `pub use` in a public module."""
    crate = json.loads(rustdoc_file.read_text())
    found = set()
    pending = [("", crate["index"][str(crate["root"])])]
    while pending:
        parent, item = pending.pop()
        is_hidden = "doc(hidden)" in str(item["attrs"])
        if item["visibility"] != "public" or is_hidden:
            continue
        if use := item["inner"].get("use"):
            name = f"{use['source']}::*" if use["is_glob"] else use["name"]
            found.add(parent + name)
        elif module := item["inner"].get("module"):
            children = (crate["index"][str(child)] for child in module["items"])
            pending += [(f"{parent}{item['name']}::", child) for child in children]
    return found


if __name__ == "__main__":
    released, current = (reexports(Path(name)) for name in sys.argv[1:])
    if lost := released - current:
        sys.exit(f"no longer re-exported: {', '.join(sorted(lost))}")

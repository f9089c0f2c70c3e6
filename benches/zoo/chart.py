#!/usr/bin/env python3
"""Draws a race as bars: the subject's time as a share of the fastest peer's, for each model and
thread count.

chart.py RACE.json OUT.svg

RACE.json is what `race.py --json` wrote; its first engine is the subject.
"""

import json
import sys
from html import escape
from pathlib import Path

LEFT, TOP, SPAN, BAR, GAP = 130, 64, 440, 13, 10
COLOURS = ("#1f6fb2", "#7fb8e0", "#2f9e6e", "#9bd4b9")


def shares(path: Path) -> dict[str, dict[int, float]]:
    found: dict[str, dict[int, float]] = {}
    for row in json.loads(path.read_text()):
        subject, *peers = (figures["median_ms"] for figures in row["engines"].values())
        found.setdefault(row["model"], {})[row["threads"]] = subject / min(peers)
    return found


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(x: float, y: float, width: float, series: int) -> str:
    colour = COLOURS[series % len(COLOURS)]
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR - 1}" fill="{colour}"/>'


def draw(models: dict[str, dict[int, float]]) -> str:
    threads = sorted({count for row in models.values() for count in row})
    unit = SPAN / max(1.0, *(share for row in models.values() for share in row.values()))
    pitch = BAR * len(threads) + GAP
    width, height = LEFT + SPAN + 60, TOP + pitch * len(models) + 10
    parts = [text(12, 20, "Time as a share of the fastest peer's (shorter is faster)")]
    for series, count in enumerate(threads):
        x = LEFT + 100 * series
        parts += [bar(x, 34, BAR, series), text(x + 18, 45, f"{count} thread{'s' * (count != 1)}")]
    line = LEFT + unit
    parts += [
        f'<path d="M{line:.0f} {TOP - 12}V{height - 10}" stroke="#999"/>',
        text(line, 45, "peer", "middle"),
    ]
    for index, (model, row) in enumerate(models.items()):
        top = TOP + pitch * index
        parts.append(text(LEFT - 8, top + BAR * len(threads) / 2 + 4, model, "end"))
        for count, share in row.items():
            y = top + BAR * threads.index(count)
            parts += [bar(LEFT, y, unit * share, threads.index(count))]
            parts += [text(LEFT + unit * share + 4, y + BAR - 3, f"{share:.2f}")]
    size = f'width="{width}" height="{height}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    Path(sys.argv[2]).write_text(draw(shares(Path(sys.argv[1]))))

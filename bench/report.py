#!/usr/bin/env python3
"""Turns saved benchmark rows into a list sorted by gap, a comparison, Markdown tables or an SVG chart."""

from __future__ import annotations

import argparse
import math
import re
import statistics
import sys
from collections import defaultdict
from html import escape
from pathlib import Path
from typing import NamedTuple

SIZE_UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
TOLERATED_LOSS = 0.05

Identity = tuple[str, str, str]


def number(text: str) -> float:
    found = re.search(r"\d[\d.]*(e[-+]?\d+)?", text)
    if not found:
        raise ValueError(f"no number in {text!r}")
    return float(found.group())


class Row(NamedTuple):
    group: str
    case: str
    coaster: str
    peer_name: str
    peer: str
    limit: str
    ratio: str
    target: str
    verdict: str

    @property
    def identity(self) -> Identity:
        return (self.group, self.case, self.peer_name)

    @property
    def measured(self) -> bool:
        return self.coaster != "-"

    def needed(self, term: str) -> float:
        """The figure at which Coaster would just meet one term of the target."""
        term = term.removeprefix("aim ")
        value = number(term)
        if term.startswith("at "):
            return value
        if term.startswith("+"):
            return number(self.peer) + value
        other, factor = (self.limit, value / 100) if "%" in term else (self.peer, value)
        return number(other) * factor if self.is_rate else number(other) / factor

    @property
    def is_rate(self) -> bool:
        return self.coaster.endswith("GB/s")

    @property
    def gap(self) -> float:
        """How many times better Coaster has to get for its hardest term; below 1 it has room."""
        if self.verdict == "MISS: gave up":
            return math.inf
        figure = number(self.coaster)
        needs = [self.needed(term) for term in self.target.split(", ")]
        return max(needs) / figure if self.is_rate else figure / min(needs)


def read_rows(file: Path) -> list[Row]:
    split = (line.split("\t") for line in file.read_text().splitlines())
    rows = [Row(*fields) for fields in split if len(fields) == len(Row._fields)]
    if not rows:
        raise ValueError(f"{file} holds no rows")
    return rows


def latest_rows(files: list[Path]) -> list[Row]:
    """A later row replaces an earlier one for the same case, so reruns can be appended."""
    return list({row.identity: row for file in files for row in read_rows(file)}.values())


def median_ratios(rows: list[Row]) -> dict[Identity, float]:
    ratios = defaultdict(list)
    for row in rows:
        if row.ratio != "-":
            ratios[row.identity].append(float(row.ratio))
    return {identity: statistics.median(taken) for identity, taken in ratios.items()}


def by_loss(old_rows: list[Row], new_rows: list[Row]) -> str:
    """How much of its ratio each case has lost. The worst comes last."""
    old, new = median_ratios(old_rows), median_ratios(new_rows)
    losses = {identity: 1 - new[identity] / old[identity] for identity in old if identity in new}

    def name(identity: Identity) -> str:
        group, case, peer_name = identity
        return f"{group}: {case}, against {peer_name}"

    lines = [f"only new: {name(identity)}" for identity in new if identity not in old]
    lines += [f"only old: {name(identity)}" for identity in old if identity not in new]
    for identity, loss in sorted(losses.items(), key=lambda item: item[1]):
        lines.append(f"{loss:7.1%}  {name(identity)}: {old[identity]:.3g} to {new[identity]:.3g}")
    failed = [row for row in new_rows if row.verdict.startswith("FAILED")]
    lines += [f"{row.group}: {row.case}: {row.verdict}" for row in failed]
    too_slow = sum(loss > TOLERATED_LOSS for loss in losses.values())
    lines.append(
        f"{len(losses)} compared: {too_slow} lost more than {TOLERATED_LOSS:.0%}. {len(failed)} failed."
    )
    return "\n".join(lines)


def by_gap(rows: list[Row], misses_only: bool) -> str:
    """The worst comes last, where a terminal leaves it in view."""
    judged = sorted((row for row in rows if row.target != "-"), key=lambda row: row.gap)
    missed = [row for row in judged if row.verdict.startswith("MISS")]
    skipped = [row for row in rows if row.verdict.startswith("skipped")]
    failed = [row for row in rows if row.verdict.startswith("FAILED")]
    lines = [f"{row.group}: {row.case}: {row.verdict}" for row in skipped]
    lines += [
        f"{row.gap:6.2f}  {row.group}: {row.case}: {row.coaster}, peer {row.peer},"
        f" limit {row.limit}; {row.target}: {row.verdict}"
        for row in (missed if misses_only else judged)
    ]
    lines += [f"{row.group}: {row.case}: {row.verdict}" for row in failed]
    met = len(judged) - len(missed)
    measured = sum(row.measured for row in rows)
    lines.append(
        f"{measured} measured: {met} met, {len(missed)} missed. {len(skipped)} skipped, {len(failed)} failed."
    )
    return "\n".join(lines)


def tables(rows: list[Row]) -> str:
    heading = ("Case", "Coaster", "Peer", "Peer's figure", "Limit", "Ratio", "Target", "Verdict")
    sections = []
    for group in dict.fromkeys(row.group for row in rows):
        cells = [heading, ("---",) * len(heading), *(row[1:] for row in rows if row.group == group)]
        lines = [" | ".join(re.sub(r"([|*])", r"\\\1", cell) for cell in line) for line in cells]
        sections.append(f"### {group}\n\n" + "\n".join(f"| {line} |" for line in lines))
    return "\n\n".join(sections)


Curves = dict[str, list[tuple[int, float]]]
COLOURS = {"Coaster": "#0b62d6", "driver": "#d9620b", "pinned": "#777777"}
PANEL_WIDTH, PLOT_WIDTH, PLOT_HEIGHT, LEFT, TOP = 440, 370, 240, 50, 60
SIZE_TICKS = ("4 B", "1 KiB", "64 KiB", "1 MiB", "16 MiB", "256 MiB", "4 GiB")


def size_of(text: str) -> int:
    count, unit = text.split()
    return int(count) * SIZE_UNITS[unit]


def curves_of(rows: list[Row], framework: str, direction: str) -> Curves:
    curves: Curves = {name: [] for name in COLOURS}
    for row in rows:
        found = re.fullmatch(rf"{re.escape(framework)} {direction} (\d+ \w*B)", row.case)
        if not found or row.group not in ("transfer", "huge"):
            continue
        size = size_of(found.group(1))
        for name, figure in zip(COLOURS, (row.coaster, row.peer, row.limit), strict=True):
            if figure != "-":
                # Small sizes are in nanoseconds, and a byte per nanosecond is a GB/s.
                curves[name].append((size, number(figure) if row.is_rate else size / number(figure)))
    return {name: sorted(points) for name, points in curves.items() if points}


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222222") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def panel(curves: Curves, title: str, left: int, top_rate: int, step: int) -> list[str]:
    smallest, largest = (math.log2(size_of(SIZE_TICKS[end])) for end in (0, -1))

    def x_of(size: int) -> float:
        return left + PLOT_WIDTH * (math.log2(size) - smallest) / (largest - smallest)

    def y_of(rate: float) -> float:
        return TOP + PLOT_HEIGHT * (1 - rate / top_rate)

    parts = [text(left + PLOT_WIDTH / 2, TOP - 14, title)]
    for rate in range(0, top_rate + 1, step):
        parts.append(f'<path d="M{left} {y_of(rate):.1f}h{PLOT_WIDTH}" stroke="#dddddd"/>')
        parts.append(text(left - 8, y_of(rate) + 4, str(rate), "end"))
    parts += [text(x_of(size_of(tick)), y_of(0) + 18, tick) for tick in SIZE_TICKS]
    for name, points in reversed(curves.items()):
        path = " ".join(f"{x_of(size):.1f},{y_of(rate):.1f}" for size, rate in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{COLOURS[name]}" stroke-width="2"/>')
    return parts


def chart(rows: list[Row], framework: str) -> str:
    panels = {direction: curves_of(rows, framework, direction) for direction in ("up", "down")}
    rates = [rate for curves in panels.values() for points in curves.values() for _, rate in points]
    if not rates:
        raise ValueError(f"the rows hold no transfer for {framework}")
    step = 10 * math.ceil(max(rates) / 80)
    top_rate = step * math.ceil(max(rates) / step)
    width, height = len(panels) * PANEL_WIDTH + 10, TOP + PLOT_HEIGHT + 34
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
        ' font-family="sans-serif" font-size="11">',
        f'<rect width="{width}" height="{height}" fill="#ffffff"/>',
    ]
    labels = {
        "Coaster": "Coaster, ordinary memory",
        "driver": "Driver, ordinary memory",
        "pinned": "Driver, pinned memory (the limit)",
    }
    for index, name in enumerate(panels["up"]):
        parts.append(text(LEFT + 200 * index, 20, f"━ {labels[name]}", "start", COLOURS[name]))
    for index, (direction, curves) in enumerate(panels.items()):
        title = f"{framework} {direction}load, GB/s by size"
        parts += panel(curves, title, LEFT + index * PANEL_WIDTH, top_rate, step)
    return "\n".join([*parts, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=("gaps", "misses", "compare", "tables", "chart"), type=str.lower)
    parser.add_argument("files", nargs="+", type=Path, help="saved rows")
    parser.add_argument("--framework", default="cuda", type=str.lower, help="whose transfers to chart")
    options = parser.parse_args()
    if options.form == "compare" and len(options.files) != 2:
        parser.error("compare takes two files: the old rows, then the new")
    try:
        rows = latest_rows(options.files)
        if options.form == "compare":
            print(by_loss(*map(read_rows, options.files)))
        elif options.form == "chart":
            print(chart(rows, options.framework))
        elif options.form == "tables":
            print(tables(rows))
        else:
            print(by_gap(rows, misses_only=options.form == "misses"))
    except (OSError, ValueError) as error:
        sys.exit(f"report.py: {error}")


if __name__ == "__main__":
    main()

"""A run's plots, as SVG that needs no style sheet."""

import itertools
import math
import re
from collections.abc import Iterator
from statistics import median
from xml.etree.ElementTree import Element

from msgspec import Struct

from heddle.perf.reports.markup import tag
from heddle.perf.reports.results import Result, Run
from heddle.perf.reports.standings import grouped, standings
from heddle.perf.reports.tables import TIMES, left_out

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # safe for colour blindness
WARNING = "#a82a1e"
WIDTH = 480
LEFT, RIGHT = 64, 440  # the edges of the area inside the axes
TOP, BOTTOM = 44, 270
LINE_HEIGHT = 18


class Point(Struct, frozen=True):
    load: str
    speed: float
    p50: float
    p99: float
    mark: str  # why it is no part of the curve, if it is not


def plots(run: Run) -> Iterator[tuple[str, Element]]:
    """Yields each plot with a name for its file."""
    colours = {server.name: COLOURS[index % len(COLOURS)] for index, server in enumerate(run.servers)}
    if len(run.servers) > 1 and standings(run):
        yield "race", _bars(run, colours)
    for title, results in grouped(run.results, lambda result: result.title).items():
        is_counted = all(result.tokens_per_second is not None for result in results if result.requests)
        unit = "tokens" if is_counted else "requests"
        notes = _notes(results)
        for name in ("first_token", "per_token", "latency"):
            timed = grouped((result for result in results if getattr(result, name)), lambda result: result.server)
            if curves := {server: _points(own, name, unit) for server, own in timed.items()}:
                plot = _curves(f"{title}: {TIMES[name]}", unit, curves, colours, notes)
                yield re.sub(r"\W+", "-", f"{title} {TIMES[name]}").strip("-"), plot


def _notes(results: list[Result]) -> list[str]:
    """A line for each load with a mark. One in which every request failed has no point, so only this shows it."""
    notes = []
    for (server, load), rounds in grouped(results, lambda result: (result.server, result.load)).items():
        marks: list[str] = []
        if failed := sum(len(result.errors) for result in rounds):
            marks.append(f"{failed} of {sum(result.sent for result in rounds)} failed")
        if any(result.status == "unknown" for result in rounds):
            marks.append("tokens unknown")
        if any(result.status == "cached" for result in rounds):
            marks.append("cached")
        if marks:
            notes.append(f"{load}: {', '.join(marks)} ({server})")
    return notes


def _points(results: list[Result], name: str, unit: str) -> list[Point]:
    """One server's points, from the lightest load to the heaviest, as medians over the rounds with the same mark."""

    def load_and_mark(result: Result) -> tuple[str, str]:
        return result.load, result.status if result.status in ("failed", "cached") else ""

    ordered = sorted(results, key=lambda result: result.rate or result.clients or 0)
    return [
        Point(
            load,
            median(getattr(result, f"{unit}_per_second") for result in rounds),
            median(getattr(result, name).p50 for result in rounds),
            median(getattr(result, name).p99 for result in rounds),
            mark,
        )
        for (load, mark), rounds in grouped(ordered, load_and_mark).items()
    ]


def _curves(
    title: str, unit: str, curves: dict[str, list[Point]], colours: dict[str, str], notes: list[str]
) -> Element:
    """Latency against throughput, with a dot for the median and a whisker up to the 99th percentile."""
    every = [point for points in curves.values() for point in points]
    x_ticks = _ticks(max(point.speed for point in every))
    y_ticks = _ticks(max(point.p99 for point in every))

    def x(speed: float) -> float:
        return LEFT + (RIGHT - LEFT) * speed / x_ticks[-1]

    def y(time: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * time / y_ticks[-1]

    parts = [
        tag("text", f"{unit}/s", x=(LEFT + RIGHT) / 2, y=BOTTOM + 2 * LINE_HEIGHT, text_anchor="middle"),
        tag(
            "text",
            "ms, median and p99",
            transform=f"translate(14 {(TOP + BOTTOM) / 2}) rotate(-90)",
            text_anchor="middle",
        ),
    ]
    for tick in x_ticks:
        parts.append(tag("line", x1=x(tick), x2=x(tick), y1=TOP, y2=BOTTOM, stroke="#e4e4e4"))
        parts.append(tag("text", f"{tick:,g}", x=x(tick), y=BOTTOM + LINE_HEIGHT, text_anchor="middle"))
    for tick in y_ticks:
        parts.append(tag("line", x1=LEFT, x2=RIGHT, y1=y(tick), y2=y(tick), stroke="#e4e4e4"))
        parts.append(tag("text", f"{tick:,g}", x=LEFT - 6, y=y(tick) + 4, text_anchor="end"))
    for index, (server, points) in enumerate(curves.items()):
        path = " ".join(f"{x(point.speed):.1f},{y(point.p50):.1f}" for point in points if not point.mark)
        own = [tag("polyline", points=path, fill="none", stroke="currentColor", stroke_width=2)]
        for point in points:
            dot_x, dot_y = x(point.speed), y(point.p50)
            whisker = f"M{dot_x:.1f} {dot_y:.1f}V{y(point.p99):.1f}m-3 0h6"
            note = f"{point.load}: {point.speed:,.1f} {unit}/s, p50 {point.p50:,.1f} ms, p99 {point.p99:,.1f} ms"
            own.append(tag("path", d=whisker, stroke="currentColor", opacity=0.6))
            label = re.sub(" clients?", "", point.load)
            if point.mark:
                cross = f"M{dot_x - 4:.1f} {dot_y - 4:.1f}l8 8m0 -8l-8 8"
                hint = tag("title", f"{point.mark}, {note}")
                own.append(tag("path", [hint], d=cross, stroke="currentColor", stroke_width=2))
                label += f" ({point.mark})"
            else:
                own.append(tag("circle", [tag("title", note)], cx=dot_x, cy=dot_y, r=4))
            is_at_edge = dot_x + 6 * len(label) > WIDTH - 6
            anchor, label_x = ("end", dot_x - 6) if is_at_edge else ("start", dot_x + 6)
            own.append(tag("text", label, x=label_x, y=dot_y - 5, font_size=10, text_anchor=anchor))
        own.append(tag("text", f"● {server}", x=LEFT, y=BOTTOM + (3 + index) * LINE_HEIGHT))
        parts.append(tag("g", own, color=colours.get(server, "black"), fill="currentColor"))
    legend_end = BOTTOM + (3 + len(curves)) * LINE_HEIGHT
    for index, note in enumerate(notes):
        parts.append(tag("text", note, x=LEFT, y=legend_end + index * LINE_HEIGHT, fill=WARNING))
    return _figure(title, legend_end + len(notes) * LINE_HEIGHT, parts)


def _bars(run: Run, colours: dict[str, str]) -> Element:
    """Each workload has a scale of its own, on which its fastest server fills the width."""
    parts = []
    y = TOP - LINE_HEIGHT
    for heading, members in itertools.groupby(standings(run), lambda standing: (standing.workload, standing.load)):
        group = list(members)
        best = max(standing.tokens_per_second or 0 for standing in group)
        y += LINE_HEIGHT + 6
        parts.append(tag("text", ", ".join(heading), x=12, y=y, font_weight="bold"))
        for standing in group:
            y += LINE_HEIGHT
            parts.append(tag("text", standing.server, x=124, y=y, text_anchor="end"))
            if speed := standing.tokens_per_second:
                width = 280 * speed / best
                parts.append(tag("rect", x=130, y=y - 11, width=width, height=14, fill=colours[standing.server]))
                parts.append(tag("text", f"{speed:,.1f}", x=136 + width, y=y))
            if standing.left_out:
                y += LINE_HEIGHT if speed else 0
                parts.append(tag("text", f"rounds left out: {left_out(standing)}", x=130, y=y, fill=WARNING))
    return _figure("Median tokens/s", y + LINE_HEIGHT, parts)


def _figure(title: str, height: int, parts: list[Element]) -> Element:
    background = tag("rect", width=WIDTH, height=height, fill="white")
    return tag(
        "svg",
        [tag("title", title), background, tag("text", title, x=12, y=22, font_size=14, font_weight="bold"), *parts],
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {WIDTH} {height}",
        width=WIDTH,
        role="img",
        font_family="sans-serif",
        font_size=12,
        fill="#222",
    )


def _ticks(most: float) -> list[float]:
    """Round numbers, from 0 to just past `most`."""
    most = most if most > 0 else 1
    power = 10.0 ** math.floor(math.log10(most / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if most / (power * factor) <= 6)
    return [step * index for index in range(math.ceil(most / step) + 1)]

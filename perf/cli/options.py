"""The options that `run` and `compare` share, and the types of their values."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec
from click import Option

from heddle.perf.loadgen.dialects import DIALECTS, Json
from heddle.perf.loadgen.pictures import LONGEST_SIDE, Size
from heddle.perf.loadgen.workloads import WORKLOADS, Span


class Parsed(click.ParamType):
    """A value that `parse` reads, or refuses with a ValueError. With `several`, a list of them between commas."""

    def __init__(self, name: str, parse: Callable[[str], Any], expected: str, several: bool = False) -> None:
        self.name = name
        self._parse = parse
        self._expected = expected
        self._several = several

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        try:
            if not self._several:
                return self._parse(value)
            return list(dict.fromkeys(self._parse(item) for item in value.split(",")))  # without repeats
        except ValueError:
            self.fail(f"{value!r} is not {self._expected}.", param, ctx)


def positive(text: str, kind: Callable[[str], Any] = float) -> Any:
    number = kind(text)
    has_leading_zero = re.match(r"0\d", text)  # so that 1,024 is not read as the list of 1 and 24
    if not 0 < number < math.inf or has_leading_zero:
        raise ValueError
    return number


def _count(text: str) -> int:
    return positive(text, int)


def _span(text: str) -> Span:
    least, most = map(_count, text.split("-") if "-" in text else [text, text])
    if least > most:
        raise ValueError
    return least, most


def _size(text: str) -> Size:
    width, height = map(_count, text.split("x"))
    if max(width, height) > LONGEST_SIDE:
        raise ValueError
    return width, height


def _target(text: str) -> Path:
    path = Path(text)
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise ValueError
    return path


POSITIVE = Parsed("number", positive, "a number above 0")
COUNTS = Parsed("n,...", _count, "a whole number above 0, or a list such as 1,4,16", several=True)
RATES = Parsed("rate,...", positive, "a number above 0, or a list such as 0.5,1,2", several=True)
SPANS = Parsed("n,...", _span, "a size such as 100, a range such as 50-220, or a list such as 100,8000", several=True)
SIZES = Parsed("WxH,...", _size, f"a size such as 640x480, with sides up to {LONGEST_SIDE}, or a list", several=True)
OBJECT = Parsed("json", msgspec.json.Decoder(Json).decode, """a JSON object, such as '{"n": 2}'""")
TARGET = Parsed("file", _target, "a file in a folder that exists and can be written to")
NAMES = click.Choice(list(WORKLOADS))
SOURCE = click.Path(exists=True, dir_okay=False, path_type=Path)

SERVER = [
    Option(["--dialect"], type=click.Choice(list(DIALECTS)), metavar="NAME", help=f"{', '.join(DIALECTS)}."),
    Option(["--stream/--no-stream"], default=None, help="First-token times and gaps need a stream, the default."),
    Option(["--model"], help="By default, the first that the server lists."),
    Option(["--extra"], type=OBJECT, help="Fields to merge into each request. A null takes one away."),
    Option(["--timeout"], type=POSITIVE, help="Seconds for one request. [default: 600]"),
]
LOAD = [
    Option(["-w", "--workload", "names"], type=NAMES, multiple=True, help="By default, all but images."),
    Option(["--prompts"], type=SOURCE, help="A JSONL file of your own, in place of a workload."),
    Option(["--clients"], type=COUNTS, help="Instead of the workload's own number. A list is a sweep."),
    Option(["--rate", "rates"], type=RATES, help="Poisson arrivals a second, in place of clients. A list is a sweep."),
    Option(["--requests"], type=click.IntRange(1), help="Instead of the workload's own number."),
    Option(["--seconds"], type=POSITIVE, help="Of arrivals at each rate, in place of --requests. [default: 20]"),
    Option(["--prompt-tokens"], type=SPANS, help="A size, a range such as 50-220, or a list of those."),
    Option(["--new-tokens"], type=SPANS, help="Likewise."),
    Option(["--shared-tokens"], type=click.IntRange(0), help="Of a cached prefix before each prompt."),
    Option(["--image-size", "image_sizes"], type=SIZES, help="Of the pictures of -w images. [default: 1024x768]"),
    Option(["--turns"], type=click.IntRange(1), help="Make each request a chat, whose turns carry the answers so far."),
    Option(["--seed"], type=int, help="Of the prompts' text. By default a new one, so that no cache has seen them."),
    Option(["--token-ids"], is_flag=True, help="Send prompts as token ids, for a model with no tokenizer."),
    Option(["--max-first-token"], type=POSITIVE, metavar="MS", help="A limit for goodput."),
    Option(["--max-per-token"], type=POSITIVE, metavar="MS", help="Another, on the mean time of later tokens."),
    Option(["--max-latency"], type=POSITIVE, metavar="MS", help="Another, on the whole request."),
]
OUTPUT = [
    Option(["--json", "as_json"], is_flag=True, help="Print a line of JSON for each measurement."),
    Option(["-o", "--output"], type=TARGET, help="Keep the results in this JSON file, as each measurement ends."),
    Option(["--report"], type=TARGET, help="Likewise, an HTML report with plots."),
]

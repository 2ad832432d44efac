"""Turns the command line into servers and a plan, and refuses what cannot work before any load is sent."""

import itertools
import math
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from click import ClickException, UsageError
from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from heddle.perf.loadgen.client import Server
from heddle.perf.loadgen.dialects import DIALECTS
from heddle.perf.loadgen.pictures import Size
from heddle.perf.loadgen.prompt_file import PromptFile
from heddle.perf.loadgen.race import Plan
from heddle.perf.loadgen.workloads import WORKLOADS, Prose, Source, Span, Workload
from heddle.perf.reports.results import Limits

OPEN_LOOP_SECONDS = 20


class LoadOptions(Struct, frozen=True):
    """The values of `options.LOAD`."""

    names: tuple[str, ...]
    prompts: Path | None
    clients: list[int] | None
    rates: list[float] | None
    requests: int | None
    seconds: float | None
    prompt_tokens: list[Span] | None
    new_tokens: list[Span] | None
    shared_tokens: int | None
    image_sizes: list[Size] | None
    turns: int | None
    seed: int | None
    token_ids: bool
    max_first_token: float | None
    max_per_token: float | None
    max_latency: float | None


def plan_for(load: LoadOptions, rounds: int = 1) -> Plan:
    _refuse_conflicts(load)
    seed = secrets.randbelow(10**6) if load.seed is None else load.seed
    prose = Prose(seed, load.token_ids)
    source: Source
    if load.prompts:
        source = file = _read_prompts(load.prompts, seed)
        bases = [Workload(load.prompts.name, 1, len(file), prompt_tokens=(0, 0), new_tokens=(128, 128))]
    else:
        source = prose
        bases = _standard_workloads(load)
    sized = [workload for base in bases for workload in _size_sweep(base, load)]
    workloads = [workload for base in sized for workload in _load_sweep(base, load)]
    limits = Limits(load.max_first_token, load.max_per_token, load.max_latency)
    return Plan(workloads, prose, source, limits, seed, rounds)


def server_for(name: str | None, address: str, flags: dict[str, Any], load: LoadOptions, plan: Plan) -> Server:
    """`flags` has the fields of a Server that the user gave."""
    url, dialect_of_route = _split_url(address)
    file = plan.source if isinstance(plan.source, PromptFile) else None
    default_dialect = "chat" if plan.image_size or (file and file.first_chat) else "completions"
    chosen = flags.get("dialect") or dialect_of_route or default_dialect
    dialect = DIALECTS[chosen]
    server = replace(Server(name or url, url, chosen, dialect.streams), **flags)
    if server.api_key and not server.api_key.isprintable():
        raise UsageError("The key has a line break or another control character in it.")
    if server.stream and not dialect.streams:
        raise UsageError(f"The {chosen} dialect has no streams: leave out --stream.")
    if not server.stream and (plan.limits.first_token or plan.limits.per_token):
        raise UsageError(f"--max-first-token and --max-per-token need a stream, and {server.name} is not streamed.")
    if load.token_ids and chosen != "completions":
        raise UsageError(f"--token-ids needs the completions dialect, not {chosen}.")
    if plan.image_size and not dialect.takes_images:
        able = ", ".join(name for name, each in DIALECTS.items() if each.takes_images)
        raise UsageError(f"The {chosen} dialect cannot carry images. Give --dialect one of {able}.")
    if file and file.first_chat and not dialect.is_chat:
        raise UsageError(f"{file.path}, line {file.first_chat}: {chosen} takes no messages. Try --dialect chat.")
    return server


def _split_url(address: str) -> tuple[str, str | None]:
    """The URL without a route, and the dialect of the route that it had."""
    try:
        url = URL(address if "://" in address else f"http://{address}")
    except ValueError:
        url = URL()
    if url.user or url.password:
        raise UsageError("The URL has a name or a password in it: give a key with --api-key.")
    if url.scheme not in ("http", "https") or not url.host or url.query_string or url.fragment:
        raise UsageError(f"{address!r} is not a server's URL, such as http://localhost:8000.")
    text = str(url).rstrip("/")
    for name, dialect in DIALECTS.items():
        if dialect.route != "/api" and url.path.rstrip("/").endswith(dialect.route):  # many base URLs end in /api
            return text.removesuffix(dialect.route), name
    return text.removesuffix("/v1"), None


def _refuse_conflicts(load: LoadOptions) -> None:
    shapes_prompts = load.names or load.prompt_tokens or load.shared_tokens or load.turns or load.token_ids
    if load.prompts and shapes_prompts:
        raise UsageError("--prompts goes with none of -w, --prompt-tokens, --shared-tokens, --turns and --token-ids.")
    if load.clients and load.rates:
        raise UsageError("Give --clients for a closed loop or --rate for an open one, not both.")
    if load.seconds and (load.requests or not load.rates):
        raise UsageError("--seconds goes with --rate, in place of --requests.")
    if load.token_ids and (load.turns or 1) > 1:
        raise UsageError("--turns cannot go with --token-ids, since answers come as text.")
    has_images = any(WORKLOADS[name].image_size for name in load.names)
    if load.image_sizes and not has_images:
        raise UsageError("--image-size goes with -w images.")
    if has_images and load.token_ids:
        raise UsageError("-w images cannot go with --token-ids, since a picture is part of a message.")
    if has_images and load.shared_tokens:
        raise UsageError("-w images cannot go with --shared-tokens, since each prompt starts with a new picture.")


def _read_prompts(path: Path, seed: int) -> PromptFile:
    try:
        return PromptFile(path, seed)
    except (OSError, ValueError) as error:
        raise ClickException(str(error)) from None


def _standard_workloads(load: LoadOptions) -> list[Workload]:
    """Those that are named. Otherwise all that are only text, or only `chat` if a size or a rate is given."""
    if load.names:
        return [WORKLOADS[name] for name in load.names]
    if load.prompt_tokens or load.new_tokens or load.shared_tokens or load.turns or load.rates:
        return [WORKLOADS["chat"]]
    return [workload for workload in WORKLOADS.values() if not workload.image_size]


def _size_sweep(base: Workload, load: LoadOptions) -> Iterator[Workload]:
    """The workload at each combination of a picture's size, a prompt length and an output length."""
    images = load.image_sizes if base.image_size else None
    sweeps = itertools.product(images or (None,), load.prompt_tokens or (None,), load.new_tokens or (None,))
    for image, prompt, new in sweeps:
        yield replace(
            base,
            prompt_tokens=prompt or base.prompt_tokens,
            new_tokens=new or base.new_tokens,
            shared_tokens=base.shared_tokens if load.shared_tokens is None else load.shared_tokens,
            image_size=image or base.image_size,
            turns=load.turns or 1,
            sizes=_sizes_in_words(load, image, prompt, new),
        )


def _sizes_in_words(load: LoadOptions, image: Size | None, prompt: Span | None, new: Span | None) -> str:
    def spelled(span: Span) -> str:
        least, most = span
        return str(least) if least == most else f"{least}-{most}"

    words = []
    if image:
        width, height = image
        words.append(f"{width}x{height}")
    if load.shared_tokens is not None:
        words.append(f"{load.shared_tokens} shared")
    if prompt:
        words.append(f"{spelled(prompt)} in")
    if new:
        words.append(f"{spelled(new)} out")
    if load.turns:
        words.append(f"{load.turns} turns")
    return ", ".join(words)


def _load_sweep(base: Workload, load: LoadOptions) -> Iterator[Workload]:
    """The workload at each arrival rate, or with each number of clients."""
    if load.rates:
        for rate in load.rates:
            yield replace(base, rate=rate, requests=load.requests or _open_loop_requests(base, load, rate))
    else:
        for clients in load.clients or [base.clients]:
            yield replace(base, clients=clients, requests=load.requests or _closed_loop_requests(base, load, clients))


def _open_loop_requests(base: Workload, load: LoadOptions, rate: float) -> int:
    """A file is sent once through, unless --seconds is given."""
    if load.prompts and not load.seconds:
        return base.requests
    return math.ceil(rate * (load.seconds or OPEN_LOOP_SECONDS))


def _closed_loop_requests(base: Workload, load: LoadOptions, clients: int) -> int:
    """A file is sent once through, with at least a request for each client. A workload grows with its clients."""
    if load.prompts:
        return max(base.requests, clients)
    return base.requests * clients // base.clients

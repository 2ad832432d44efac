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
from heddle.perf.loadgen.prompt_file import PromptFile
from heddle.perf.loadgen.race import Plan
from heddle.perf.loadgen.workloads import WORKLOADS, Prose, Span, Workload
from heddle.perf.reports.results import Limits

OPEN_SECONDS = 20


class Wishes(Struct, frozen=True):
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
    turns: int | None
    seed: int | None
    token_ids: bool
    max_first_token: float | None
    max_per_token: float | None
    max_latency: float | None


def plan_for(wishes: Wishes, rounds: int = 1) -> Plan:
    _refuse_conflicts(wishes)
    seed = secrets.randbelow(10**6) if wishes.seed is None else wishes.seed
    prose, file = Prose(seed, wishes.token_ids), None
    if wishes.prompts:
        try:
            file = PromptFile(wishes.prompts, seed)
        except (OSError, ValueError) as error:
            raise ClickException(str(error)) from None
        bases = [Workload(wishes.prompts.name, 1, len(file), prompt_tokens=(0, 0), new_tokens=(128, 128))]
    else:
        is_sized = wishes.prompt_tokens or wishes.new_tokens or wishes.shared_tokens or wishes.turns or wishes.rates
        bases = [WORKLOADS[name] for name in wishes.names or (["chat"] if is_sized else WORKLOADS)]
    workloads = [each for base in bases for sized in _sized(base, wishes) for each in _loaded(sized, wishes)]
    limits = Limits(wishes.max_first_token, wishes.max_per_token, wishes.max_latency)
    return Plan(workloads, prose, file or prose, limits, seed, rounds)


def server_for(name: str | None, address: str, flags: dict[str, Any], wishes: Wishes, plan: Plan) -> Server:
    """`flags` has the fields of a Server that the user gave."""
    url, implied = _split(address)
    file = plan.source if isinstance(plan.source, PromptFile) else None
    chosen = flags.get("dialect") or implied or ("chat" if file and file.first_chat else "completions")
    dialect = DIALECTS[chosen]
    server = replace(Server(name or url, url, chosen, dialect.streams), **flags)
    if server.api_key and not server.api_key.isprintable():
        raise UsageError("The key has a line break or another control character in it.")
    if server.stream and not dialect.streams:
        raise UsageError(f"The {chosen} dialect has no streams: leave out --stream.")
    if not server.stream and (plan.limits.first_token or plan.limits.per_token):
        raise UsageError(f"--max-first-token and --max-per-token need a stream, and {server.name} is not streamed.")
    if wishes.token_ids and chosen != "completions":
        raise UsageError(f"--token-ids needs the completions dialect, not {chosen}.")
    if file and file.first_chat and not dialect.is_chat:
        raise UsageError(f"{file.path}, line {file.first_chat}: {chosen} takes no messages. Try --dialect chat.")
    return server


def _split(address: str) -> tuple[str, str | None]:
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
        if dialect.route != "/api" and url.path.rstrip("/").endswith(dialect.route):  # many a base ends in /api
            return text.removesuffix(dialect.route), name
    return text.removesuffix("/v1"), None


def _refuse_conflicts(wishes: Wishes) -> None:
    shaping = wishes.names or wishes.prompt_tokens or wishes.shared_tokens or wishes.turns or wishes.token_ids
    if wishes.prompts and shaping:
        raise UsageError("--prompts goes with none of -w, --prompt-tokens, --shared-tokens, --turns and --token-ids.")
    if wishes.clients and wishes.rates:
        raise UsageError("Give --clients for a closed loop or --rate for an open one, not both.")
    if wishes.seconds and (wishes.requests or not wishes.rates):
        raise UsageError("--seconds goes with --rate, in place of --requests.")
    if wishes.token_ids and (wishes.turns or 1) > 1:
        raise UsageError("--turns cannot go with --token-ids, since answers come as text.")


def _sized(base: Workload, wishes: Wishes) -> Iterator[Workload]:
    def spelled(span: Span) -> str:
        return "-".join(map(str, dict.fromkeys(span)))

    for prompt, new in itertools.product(wishes.prompt_tokens or (None,), wishes.new_tokens or (None,)):
        words = [
            wishes.shared_tokens is not None and f"{wishes.shared_tokens} shared",
            prompt and f"{spelled(prompt)} in",
            new and f"{spelled(new)} out",
            wishes.turns and f"{wishes.turns} turns",
        ]
        yield replace(
            base,
            prompt_tokens=prompt or base.prompt_tokens,
            new_tokens=new or base.new_tokens,
            shared_tokens=base.shared_tokens if wishes.shared_tokens is None else wishes.shared_tokens,
            turns=wishes.turns or 1,
            sizes=", ".join(word for word in words if isinstance(word, str)),
        )


def _loaded(base: Workload, wishes: Wishes) -> Iterator[Workload]:
    """More clients, or a higher rate, bring more requests with them. A file is sent once through."""
    given = wishes.requests or (base.requests if wishes.prompts and not wishes.seconds else 0)
    for rate in wishes.rates or ():
        yield replace(base, rate=rate, requests=given or math.ceil(rate * (wishes.seconds or OPEN_SECONDS)))
    for clients in wishes.clients or ([] if wishes.rates else [base.clients]):
        own = max(given, clients) if given else base.requests * clients // base.clients
        yield replace(base, clients=clients, requests=wishes.requests or own)

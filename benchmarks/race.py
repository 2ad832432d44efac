"""Races Heddle against ik_llama.cpp and Ollama on one GGUF file, and prints its shares of the machine's ceilings.

Each server starts twice: with one slot for the long workloads, and then with eight for the short ones. Its memory and
its time to be ready are those of the second start.
"""

import asyncio
import secrets
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

import click
import gguf
import msgspec
from contestants import Contestant, Heddle, IkLlama, Memory, Ollama, Started, memory_of, started
from msgspec.structs import replace
from shares import kernel_instructions

from heddle.api.config.settings import Settings
from heddle.api.engine.resolve import resolve_model
from heddle.perf.hardware import ceiling, machine, model_work
from heddle.perf.loadgen.client import Server
from heddle.perf.loadgen.pausing import Pauser, pausing
from heddle.perf.loadgen.race import Plan, Unmeasurable, prepare, race
from heddle.perf.loadgen.workloads import WORKLOADS, Prompt, Prose, Request, Workload
from heddle.perf.reports.results import Limits, Result, Run, ServerInfo
from heddle.perf.reports.standings import standings
from heddle.scheduler.multihost.cluster import Cluster

SOLO = replace(WORKLOADS["solo"], requests=1)
PREFILL = replace(WORKLOADS["prefill"], requests=1)
USERS = Workload("users", clients=8, requests=8, prompt_tokens=(50, 135), new_tokens=(48, 80))
LONG = replace(PREFILL, name="long", prompt_tokens=(6000, 6000))
DEEP = replace(SOLO, name="deep", prompt_tokens=(4, 4), new_tokens=(48, 48), shared_tokens=8000)
RACED = {workload.name: workload for workload in (SOLO, PREFILL, USERS, LONG, DEEP)}
OURS = "heddle"
ROUNDS = 3
CEILING_SECONDS = 1.5


class Rounds:
    """Limits such as 3, ollama=1 or ollama:long=0. The least that applies holds."""

    def __init__(self, texts: tuple[str, ...], sides: list[str]) -> None:
        self._limits: dict[frozenset[str], int] = {frozenset(): ROUNDS}
        for text in texts:
            scope, _, count = text.rpartition("=")
            names = frozenset(scope.split(":") if scope else ())
            if not count.isdigit() or not names <= {*sides, *RACED}:
                raise click.BadParameter(f"{text!r} is not like 3, ollama=1 or ollama:long=0.", param_hint="--rounds")
            self._limits[names] = int(count)

    def of(self, side: str, workload: Workload) -> int:
        return min(count for names, count in self._limits.items() if names <= {side, workload.name})


class AfterPrefix:
    """Requests that follow the same prefix in every round, so that each server computes it once."""

    def __init__(self, prefix: str, prose: Prose) -> None:
        self._prefix = prefix
        self._prose = prose

    def requests(self, workload: Workload, step: int) -> tuple[Prompt, list[Request]]:
        _, endings = self._prose.requests(replace(workload, shared_tokens=0), step)
        return self._prefix, [replace(each, prompt=f"{self._prefix}{each.prompt}") for each in endings]


class Roofline:
    """The most tokens a second that the file allows, if arithmetic and memory overlap fully and no draft is used."""

    def __init__(self, file: Path) -> None:
        self._config = resolve_model(Settings(model=str(file), device="cpu"), Cluster.from_environment(None)).model
        sizes = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors}
        if "output.weight" in sizes:
            del sizes["token_embd.weight"]
        self._expert_bytes = sum(size for name, size in sizes.items() if "_exps" in name)
        self._dense_bytes = sum(sizes.values()) - self._expert_bytes

    def step_bytes(self, rows: int) -> float:
        """Of the weights that a step reads, if each row chooses its experts at random."""
        moe = next((layer.moe for layer in self._config.layers if layer.moe), None)
        chosen = 1 - (1 - moe.top_k / moe.count) ** rows if moe else 0
        return self._dense_bytes + chosen * self._expert_bytes

    def speed(self, result: Result, bytes_per_second: float, operations_per_second: float) -> float:
        assert result.prompt_tokens and result.new_tokens and result.clients
        workload = RACED[result.workload]
        prompt = result.prompt_tokens // result.requests
        work = model_work.of_config(self._config, prompt, prompt + result.new_tokens // result.requests // 2)
        if workload.counts_prompt:
            return operations_per_second / work.prefill_operations
        prompt_operations = 0 if workload is DEEP else result.prompt_tokens * work.prefill_operations
        token_operations = 2 * work.decode_weights + prompt_operations / result.new_tokens
        token_bytes = self.step_bytes(result.clients) / result.clients + work.decode_cache_bytes
        return min(operations_per_second / token_operations, bytes_per_second / token_bytes)


class Race:
    def __init__(self, contestants: list[Contestant], workloads: list[Workload], rounds: Rounds) -> None:
        self._contestants = contestants
        self._workloads = workloads
        self._rounds = rounds
        self._seed = secrets.randbelow(10**6)
        self._tokens_per_word = 1.0
        self._prefix = ""  # of `deep`
        self._longest = ""  # the last prompt of `long`, which the prefix starts with
        self.results: list[Result] = []
        self.ceilings: list[ceiling.Ceiling] = []
        self.first_starts: dict[str, Started] = {}
        self.second_starts: dict[str, Started] = {}
        self.memory_afterwards: dict[str, Memory] = {}

    async def run(self) -> None:
        async with self._serving(1, self.first_starts) as (servers, pauser):
            for workload in LONG, DEEP:
                await self._alternate(servers, pauser, [workload])
        async with self._serving(USERS.clients, self.second_starts) as (servers, pauser):
            await self._alternate(servers, pauser, [SOLO, PREFILL, USERS], measures_ceilings=True)
            self.memory_afterwards = {server.name: memory_of(server.pid) for server in servers}

    def as_run(self) -> Run:
        servers = [start.server for start in reversed(self.first_starts.values())]
        return Run(
            began=datetime.now(UTC).isoformat(timespec="seconds"),
            machine=machine.processor(),
            seed=self._seed,
            limits=Limits(),
            servers=[ServerInfo(s.name, s.url, s.model, s.dialect, s.stream, s.extra) for s in servers],
            results=self.results,
        )

    @asynccontextmanager
    async def _serving(self, slots: int, starts: dict[str, Started]) -> AsyncIterator[tuple[list[Server], Pauser]]:
        """Each server starts while the others are paused. A peer that cannot load the file leaves the race.

        Heddle starts last, since Ollama touches the file as it adds it, which outdates Heddle's packed weights.
        """
        async with AsyncExitStack() as stack:
            for contestant in self._contestants[::-1]:
                try:
                    with pausing([start.server.pid for start in starts.values()]) as pauser:
                        pauser.pause_all_but(None)
                        starts[contestant.name] = await stack.enter_async_context(started(contestant, slots))
                except Unmeasurable as error:
                    if isinstance(contestant, Heddle):
                        raise
                    click.echo(error, err=True)
                    self._contestants.remove(contestant)
            servers = [starts[contestant.name].server for contestant in self._contestants]
            prose = Prose(self._seed)
            await prepare(servers[:1], Plan([], prose, prose, Limits(), self._seed))
            self._tokens_per_word = prose.tokens_per_word
            yield servers, stack.enter_context(pausing([server.pid for server in servers]))

    async def _alternate(
        self, servers: list[Server], pauser: Pauser, workloads: list[Workload], measures_ceilings: bool = False
    ) -> None:
        """A different server goes first in each round."""
        workloads = [workload for workload in workloads if workload in self._workloads]
        counts = [self._rounds.of(server.name, workload) for server in servers for workload in workloads]
        for index in range(max([1, *counts])):
            if measures_ceilings:
                pauser.pause_all_but(None)
                self.ceilings.append(ceiling.measure(kernel_instructions(), None, CEILING_SECONDS, None))
            first = index % len(servers)
            for workload in workloads:
                plan = self._plan(workload, index)
                for server in servers[first:] + servers[:first]:
                    if index < self._rounds.of(server.name, workload):
                        await self._measure(server, pauser, plan, index + 1)

    def _plan(self, workload: Workload, round_index: int) -> Plan:
        prose = Prose(self._seed + round_index)
        prose.tokens_per_word = self._tokens_per_word
        if workload is LONG:
            self._longest = f"{prose.requests(LONG)[1][0].prompt}\n"
        if workload is not DEEP:
            return Plan([workload], prose, prose, Limits(), self._seed)
        if not self._prefix:
            missing = DEEP.shared_tokens - (LONG.prompt_tokens[0] if self._longest else 0)
            self._prefix = f"{self._longest}{prose.requests(replace(DEEP, shared_tokens=missing))[0]}"
        return Plan([workload], prose, AfterPrefix(self._prefix, prose), Limits(), self._seed)

    async def _measure(self, server: Server, pauser: Pauser, plan: Plan, round_number: int) -> None:
        """`deep` is timed from its first token, so that it does not depend on the prefix cache."""
        is_deep = plan.workloads == [DEEP]
        try:
            [result] = [each async for each in race([replace(server, stream=is_deep)], plan, pauser)]
        except Unmeasurable as error:
            click.echo(error, err=True)
            return
        if is_deep:
            result = replace(result, tokens_per_second=result.per_token and 1000 / result.per_token.p50)
        self.results.append(replace(result, round=round_number))
        click.echo(
            f"round {round_number}, {result.workload}, {server.name}: {result.tokens_per_second or 0:,.1f} tokens/s, "
            f"{result.prompt_tokens} in, {result.new_tokens} out, {result.seconds:.1f} s, {result.status} "
            + " ".join(result.errors[:1]),
            err=True,
        )


def report(finished: Race, roofline: Roofline, file: Path) -> str:
    """A Markdown table. In brackets is Heddle's speed over that server's, as a median over their rounds."""
    bandwidth = median(each.median_bytes_per_second for each in finished.ceilings)
    arithmetic = median(each.operations_per_second["int8"] for each in finished.ceilings)
    sides = list(reversed(finished.second_starts))
    speeds = {
        (each.workload, each.server): f"{each.tokens_per_second:,.1f}" + (f" ({each.ratio:.2f})" if each.ratio else "")
        for each in standings(finished.as_run())
        if each.tokens_per_second
    }
    rows = [["", *sides, "Ceiling", "Heddle's share"], ["---"] * (len(sides) + 3)]
    for name in RACED:
        own = [r for r in finished.results if (r.workload, r.server, r.status) == (name, OURS, "ok")]
        if own := [result for result in own if result.tokens_per_second]:
            most = roofline.speed(own[0], bandwidth, arithmetic)
            share = median(result.tokens_per_second for result in own) / most
            cells = [speeds.get((name, side), "") for side in sides]
            rows.append([f"{name}, tokens/s", *cells, f"{most:,.1f}", f"{share:.0%}"])
    figures = {
        "First start, s": lambda side: finished.first_starts[side].seconds,
        "Second start, s": lambda side: finished.second_starts[side].seconds,
        "Resident when ready, GiB": lambda side: finished.second_starts[side].memory.resident / 2**30,
        "With whole mapped files, GiB": lambda side: finished.second_starts[side].memory.mapped / 2**30,
        "Resident afterwards, GiB": lambda side: finished.memory_afterwards[side].resident / 2**30,
    }
    rows += [[label, *(f"{figure(side):.2f}" for side in sides), "", ""] for label, figure in figures.items()]
    last = finished.ceilings[-1]
    head = (
        f"{file.name}: {file.stat().st_size / 2**30:.2f} GiB, of which a token reads "
        f"{roofline.step_bytes(1) / 1e6:,.0f} MB\n"
        f"{last.processor}, {last.threads} cores, {last.instructions}: {bandwidth / 1e9:.1f} GB/s, "
        f"{arithmetic / 1e9:,.0f} GOP/s in int8\n"
    )
    return "\n".join([head, *(f"| {' | '.join(row)} |" for row in rows)])


_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


@click.command(help=__doc__)
@click.argument("file", type=_FILE)
@click.option("--ik", type=_FILE, help="The llama-server of ik_llama.cpp.")
@click.option("--ollama", type=_FILE, help="Ollama's executable.")
@click.option("--heddle-flags", default="", help="Such as '--draft MODEL'. Paths have to be absolute.")
@click.option(
    "--ik-flags", default=["-rtr"], multiple=True, help="-rtr by default. If repeated, it adds ik2 and so on."
)
@click.option("--ollama-variables", default=[""], multiple=True, help="Such as OLLAMA_FLASH_ATTENTION=0. Likewise.")
@click.option("-w", "--workload", "names", type=click.Choice(list(RACED)), multiple=True, help="By default, all.")
@click.option("--rounds", multiple=True, help=f"{ROUNDS} by default. ollama=1, long=1 or ollama:long=0 limits some.")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), help="Each round's results, for `heddle bench report`."
)
def main(
    file: Path,
    ik: Path | None,
    ollama: Path | None,
    heddle_flags: str,
    ik_flags: tuple[str, ...],
    ollama_variables: tuple[str, ...],
    names: tuple[str, ...],
    rounds: tuple[str, ...],
    output: Path | None,
) -> None:
    entries = (
        (OURS, Heddle, Path(sys.executable), [heddle_flags]),
        ("ik", IkLlama, ik, ik_flags),
        ("ollama", Ollama, ollama, ollama_variables),
    )
    with tempfile.TemporaryDirectory() as folder:
        contestants = []
        for first_name, kind, program, variants in entries:
            for number, options in enumerate(variants if program else (), 1):
                name = first_name if number == 1 else f"{first_name}{number}"
                contestants.append(kind(name, program, file, Path(folder, name), shlex.split(options)))
        limits = Rounds(rounds, [contestant.name for contestant in contestants])
        contest = Race(contestants, [RACED[name] for name in names or RACED], limits)
        try:
            asyncio.run(contest.run())
        except Unmeasurable as error:
            raise click.ClickException(str(error)) from None
        finally:
            if output:
                output.write_bytes(msgspec.json.encode(contest.as_run()))
    click.echo(report(contest, Roofline(file), file))


if __name__ == "__main__":
    main()

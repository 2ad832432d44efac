"""The `heddle bench` command."""

import secrets
from collections.abc import AsyncIterator

import aiohttp
import click
import msgspec
import uvloop

from heddle.api.plugin import hookimpl
from heddle.perf import load
from heddle.perf.client import Client
from heddle.perf.load import Percentiles, Result
from heddle.perf.workloads import WORKLOADS, Prose, Workload

ROW = "{:<8} {:>8} {:>9}  {:>22}  {:>22}  {:>22}"


@hookimpl
def commands() -> list[click.Command]:
    return [bench]


@click.command()
@click.argument("url")
@click.option("-w", "--workload", "names", type=click.Choice(list(WORKLOADS)), multiple=True, help="By default, all.")
@click.option("--stream/--no-stream", default=True, help="First-token times and gaps need a stream, the default.")
@click.option("--model", help="By default, the first that the server lists.")
@click.option("--api-key", envvar="HEDDLE_API_KEY", help="Sent as a bearer token.")
@click.option("--clients", type=click.IntRange(1), help="Instead of the workload's own number.")
@click.option("--requests", type=click.IntRange(1), help="Instead of the workload's own number.")
@click.option("--seed", type=int, help="Of the prompts' text. By default a new one, so that no cache has seen them.")
@click.option("--token-ids", is_flag=True, help="Send prompts as token ids, for a model with no tokenizer.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=600, help="Seconds for one request.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each workload.")
def bench(
    url: str,
    names: tuple[str, ...],
    stream: bool,
    model: str | None,
    api_key: str | None,
    clients: int | None,
    requests: int | None,
    seed: int | None,
    token_ids: bool,
    timeout: float,
    as_json: bool,
) -> None:
    """Measure the OpenAI-compatible server at URL."""
    seed = secrets.randbelow(10**6) if seed is None else seed
    workloads = [_resized(WORKLOADS[name], clients, requests) for name in names or WORKLOADS]

    async def results() -> AsyncIterator[Result]:
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(timeout),
        ) as session:
            client, prose = Client(session, url, model), Prose(seed, token_ids)
            if not model:
                await client.find_model()
            await load.calibrate(client, prose, stream)
            if not as_json:
                click.echo(f"{client.model or url}, {'streamed' if stream else 'not streamed'}, seed {seed}")
                click.echo(ROW.format("", "", "", "first token, ms", "gap, ms", "whole request, ms"))
                click.echo(ROW.format("workload", "requests", "tokens/s", *["p50 / p90 / p99"] * 3))
            for workload in workloads:
                yield await load.run(client, workload, prose, stream)

    async def report() -> list[str]:
        errors = []
        async for result in results():
            click.echo(msgspec.json.encode(result) if as_json else _row(result))
            errors += result.errors
        return errors

    try:
        errors = uvloop.run(report())
    except load.FAILURES as error:
        raise click.ClickException(f"Cannot measure {url}: {load.describe(error)}.") from None
    if errors:
        raise click.ClickException(f"{len(errors)} requests failed, and are not counted. The first: {errors[0]}.")


def _resized(workload: Workload, clients: int | None, requests: int | None) -> Workload:
    """More clients bring more requests with them."""
    clients = clients or workload.clients
    requests = requests or workload.requests * clients // workload.clients
    return msgspec.structs.replace(workload, clients=clients, requests=requests)


def _row(result: Result) -> str:
    def cell(times: Percentiles | None) -> str:
        return f"{times.p50:.0f} / {times.p90:.0f} / {times.p99:.0f}" if times else "-"

    times = map(cell, (result.first_token, result.gap, result.latency))
    return ROW.format(result.workload, result.requests, f"{result.tokens_per_second:.1f}", *times)

"""`heddle check`: whether this machine computes a model rightly, and how fast."""

import asyncio
import logging

import click
from msgspec.structs import replace

from heddle.api.config.settings import Settings
from heddle.api.engine.registry import load_engine
from heddle.api.engine.resolve import read_setup
from heddle.api.http.server import Signals, follow
from heddle.core.config import Setup
from heddle.core.errors import StartError
from heddle.core.self_check_report import ERROR_LIMIT, Findings
from heddle.scheduler.multihost.cluster import Cluster
from heddle.scheduler.supervision.supervisor import Supervisor

FLAGS = (
    "revision",
    "tokenizer",
    "quantize",
    "lora",
    "max_context",
    "cache_memory",
    "threads",
    "ranks",
    "device",
    "backend",
    "random_weights",
)

log = logging.getLogger("heddle")


async def check(settings: Settings) -> None:
    cluster = Cluster.from_environment(settings.ranks)
    if cluster.host:
        return await follow(settings, cluster)
    async with Supervisor(cluster, settings.hang_seconds) as engine:

        async def examine() -> tuple[Setup, Findings]:
            log.info("Opening %s", settings.model)
            setup = replace(await asyncio.to_thread(read_setup, replace(settings, draft="off"), cluster), examine=True)
            if setup.backend == "transformers":
                raise StartError(f"{settings.model} runs through transformers, so there are no kernels to check.")
            findings = (await load_engine(setup, engine)).findings
            assert findings
            return setup, findings

        if not (result := await Signals().unless_stopped(examine())):
            raise StartError("The check was interrupted.")
        setup, findings = result
        click.echo("\n".join(_report(setup, findings)))
        if not findings.comparison.matches:
            raise StartError("The logits do not match the reference's, so this back end's answers would be wrong.")
        if not findings.comparison.invariant and (setup.backend, setup.device) in (("cpu", "cpu"), ("triton", "cuda")):
            raise StartError("The logits depend on the batch, so a seed's text may vary on this machine.")


def _report(setup: Setup, findings: Findings) -> list[str]:
    found, layers = findings.comparison, setup.architecture.layers
    part = "" if found.layers == layers else f", over the first {found.layers} of {layers} layers for want of memory"
    speed = findings.step_bytes / findings.steps[0].seconds
    rows = [
        ("Against the reference", f"error {found.error:.2g} (limit {ERROR_LIMIT}), mean KL {found.kl:.2g}{part}"),
        ("In any batch", "the same bits" if found.invariant else "other bits"),
        *(
            (
                f"{step.sequences} x {step.tokens // step.sequences} tokens",
                f"{1000 * step.seconds:.2f} ms a step, {step.tokens / step.seconds:,.0f} tokens/s",
            )
            for step in findings.steps
        ),
        ("Memory", f"{findings.bandwidth / 1e9:,.1f} GB/s"),
        ("One sequence's weights", f"{speed / 1e9:,.1f} GB/s, {speed / findings.bandwidth:.0%} of that"),
    ][: -1 if setup.architecture.encoding else None]
    return [f"{name:<24}{value}" for name, value in rows]

"""`heddle check`: whether this machine computes a model rightly, and how fast."""

import asyncio
import logging

import click
from msgspec.structs import replace

from heddle.api.config.settings import Settings
from heddle.api.engine.registry import load_engine
from heddle.api.engine.resolve import resolve_model
from heddle.api.http.server import Signals, follow
from heddle.core.config import WorkerConfig
from heddle.core.errors import StartError
from heddle.core.self_check_report import ERROR_LIMIT, SelfCheckReport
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

        async def examine() -> tuple[WorkerConfig, SelfCheckReport]:
            log.info("Opening %s", settings.model)
            worker_config = replace(
                await asyncio.to_thread(resolve_model, replace(settings, draft="off"), cluster), examine=True
            )
            if worker_config.backend == "transformers":
                raise StartError(f"{settings.model} runs through transformers, so there are no kernels to check.")
            self_check_report = (await load_engine(worker_config, engine)).self_check_report
            assert self_check_report
            return worker_config, self_check_report

        if not (result := await Signals().unless_stopped(examine())):
            raise StartError("The check was interrupted.")
        worker_config, self_check_report = result
        click.echo("\n".join(_report(worker_config, self_check_report)))
        if not self_check_report.comparison.matches:
            raise StartError("The logits do not match the reference's, so this back end's answers would be wrong.")
        if not self_check_report.comparison.invariant and (worker_config.backend, worker_config.device) in (
            ("cpu", "cpu"),
            ("triton", "cuda"),
        ):
            raise StartError("The logits depend on the batch, so a seed's text may vary on this machine.")


def _report(worker_config: WorkerConfig, self_check_report: SelfCheckReport) -> list[str]:
    found, layers = self_check_report.comparison, worker_config.model.layers
    part = "" if found.layers == layers else f", over the first {found.layers} of {layers} layers for want of memory"
    speed = self_check_report.step_bytes / self_check_report.steps[0].seconds
    rows = [
        ("Against the reference", f"error {found.error:.2g} (limit {ERROR_LIMIT}), mean KL {found.kl:.2g}{part}"),
        ("In any batch", "the same bits" if found.invariant else "other bits"),
        *(
            (
                f"{step.sequences} x {step.tokens // step.sequences} tokens",
                f"{1000 * step.seconds:.2f} ms a step, {step.tokens / step.seconds:,.0f} tokens/s",
            )
            for step in self_check_report.steps
        ),
        ("Memory", f"{self_check_report.bandwidth / 1e9:,.1f} GB/s"),
        ("One sequence's weights", f"{speed / 1e9:,.1f} GB/s, {speed / self_check_report.bandwidth:.0%} of that"),
    ][: -1 if worker_config.model.pooler else None]
    return [f"{name:<24}{value}" for name, value in rows]

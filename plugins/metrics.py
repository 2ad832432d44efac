"""`/metrics` for Prometheus, with vLLM's names after a prefix."""

import functools
import itertools
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from aiohttp import web
from msgspec import Meta, Struct

from heddle.api.plugin import Call, Figures, Histogram, Route, hookimpl

TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Settings(Struct, frozen=True):
    metrics_prefix: Annotated[
        str, Meta(pattern=r"^[a-zA-Z_][a-zA-Z0-9_:]*\Z", description="Of each metric's name. vLLM's is vllm:")
    ] = "heddle:"


class Metric(NamedTuple):
    name: str
    meaning: str
    value: float | Histogram
    labels: dict[str, object] | None = None

    @property
    def kind(self) -> str:
        return "histogram" if isinstance(self.value, Histogram) else "counter" if "_total" in self.name else "gauge"


@hookimpl
def settings() -> type[Settings]:
    return Settings


@hookimpl
def routes(settings: Settings) -> list[Route]:
    prefix = settings.metrics_prefix + "_" * (settings.metrics_prefix[-1] not in ":_")
    return [Route("GET", "/metrics", functools.partial(metrics, prefix), sends="text/plain", polled=True)]


async def metrics(prefix: str, call: Call[None]) -> web.Response:
    """Each model's figures, for Prometheus."""
    families: dict[str, list[str]] = {}
    for model, figures in {model.base: model.stats() for model in call.models()}.items():
        for metric in _metrics(figures):
            name = prefix + metric.name
            lines = families.setdefault(name, [f"# HELP {name} {metric.meaning}.", f"# TYPE {name} {metric.kind}"])
            lines += _samples(name, {"engine": 0, "model_name": model, **(metric.labels or {})}, metric.value)
    text = "".join(f"{line}\n" for lines in families.values() for line in lines)
    return web.Response(body=text.encode(errors="replace"), headers={"Content-Type": TEXT})


def _metrics(figures: Figures) -> list[Metric]:
    totals, used = figures.totals, figures.pages_in_use / max(figures.pages, 1)
    cache: dict[str, object] = {"block_size": figures.page_tokens, "num_gpu_blocks": figures.pages}
    return [
        Metric("num_requests_running", "Requests that have a place in the steps", figures.running),
        Metric("num_requests_waiting", "Requests that wait for a place", figures.waiting),
        Metric("num_requests_paused", "Requests that wait for their clients to read", figures.paused),
        Metric("kv_cache_usage_perc", "The part of the cache in use, from 0 to 1", used),
        Metric("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc", used),
        Metric("cache_config_info", "Tokens in a page, and pages in the cache", 1, cache),
        Metric("prefix_cache_queries_total", "Prompt tokens sought in the cache", totals.prompt_tokens),
        Metric("prefix_cache_hits_total", "Prompt tokens found in the cache", totals.cached_tokens),
        Metric("num_preemptions_total", "Times that a running request gave up its place", figures.preemptions),
        Metric("engine_restarts_total", "Times that the engine was restarted", figures.restarts),
        Metric("prompt_tokens_total", "Prompt tokens, cached ones too", totals.prompt_tokens),
        Metric("generation_tokens_total", "Generated tokens", totals.generated_tokens),
        *(
            Metric("request_success_total", "Requests that have ended", count, {"finished_reason": reason})
            for reason, count in totals.ended.items()
        ),
        Metric("request_queue_time_seconds", "From queueing to the first step", totals.queue),
        Metric("request_prefill_time_seconds", "From the first step to the first token", totals.prefill),
        Metric("request_decode_time_seconds", "From the first token to the last", totals.decode),
        Metric("time_to_first_token_seconds", "From arrival to the first token", totals.first_token),
        Metric("inter_token_latency_seconds", "From one token to the next", totals.gap),
        Metric("e2e_request_latency_seconds", "From arrival to the end", totals.whole),
        Metric("request_prompt_tokens", "Tokens in a prompt", totals.prompt_length),
        Metric("request_generation_tokens", "Tokens in an answer", totals.answer_length),
    ]


def _samples(name: str, labels: dict[str, object], value: float | Histogram) -> Iterator[str]:
    text = ",".join(f'{label}="{_escaped(str(each))}"' for label, each in labels.items())
    if not isinstance(value, Histogram):
        yield f"{name}{{{text}}} {value}"
        return
    for bound, count in zip([*map(float, value.bounds), "+Inf"], itertools.accumulate(value.counts), strict=True):
        yield f'{name}_bucket{{{text},le="{bound}"}} {count}'
    yield f"{name}_count{{{text}}} {sum(value.counts)}"
    yield f"{name}_sum{{{text}}} {value.sum}"


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")

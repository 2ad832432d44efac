"""Runs a list of any length through the engine: all of it is checked first, and then a window of it runs at a time."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from heddle.api.engine.engine import AsyncEngine
from heddle.api.engine.generation import Generation
from heddle.api.engine.model import ServedModel
from heddle.api.engine.pooling import PreparedPooling
from heddle.api.engine.preparation import PreparedRequest
from heddle.api.engine.types import Caller
from heddle.api.errors import ApiError, cancelled
from heddle.jobs import Prompts, Texts
from heddle.progress import Progress
from heddle.results import Result, result_of

P = TypeVar("P")

CALLER = Caller("")  # as on a server without keys, so all calls share the prefix cache
TEXTS_IN_A_JOB = 256
POOLING_JOBS_AT_ONCE = 8


async def generate_all(engine: AsyncEngine, prompts: Prompts, progress: Progress) -> list[Result]:
    model = engine.models.find(prompts.model, "generator")
    results: list[Result] = [None] * len(prompts.items)  # type: ignore[list-item]

    async def run(index: int, prepared: PreparedRequest) -> None:
        with _naming_the_prompt(prompts, index):
            generation = engine.submit(prepared, time.monotonic())
            try:
                choices = await generation.fold()
            finally:
                generation.abort(cancelled())
        results[index] = result_of(choices, generation.usage, prompts.pydantic_class)
        progress.done += 1
        progress.tokens += results[index].usage.completion_tokens

    async def prepare(index: int) -> PreparedRequest:
        progress.checked = max(progress.checked, index + 1)
        return await _prepare(engine, model, prompts, index)

    # Twice as many as fit a step, so that the scheduler never waits for the next prompt.
    window = -(-2 * model.base.info.worker_config.max_running // prompts.choices)
    await _check_then_run(range(len(results)), prepare, run, max(window, 2))
    return results


async def start_stream(engine: AsyncEngine, prompts: Prompts) -> Generation:
    """All prompts as one job, as in a streamed request to the server."""
    model = engine.models.find(prompts.model, "generator")
    if not prompts.items:
        raise ApiError("Invalid prompt: it is empty.", param="prompt")
    if prompts.is_list:
        for index in range(len(prompts.items)):
            await _prepare(engine, model, prompts, index)
    jobs = [prompts.job_of(item) for item in prompts.items]
    job = replace(jobs[0], prompts=[job.prompts[0] for job in jobs], streamed=True)
    return await engine.generate(model, job, CALLER, time.monotonic())


async def pool_all(engine: AsyncEngine, texts: Texts, progress: Progress) -> np.ndarray:
    """float32 [text, width]. A reranker's width is 1."""
    model = engine.models.find(texts.model, texts.job.kind)
    model.base.check_kind(texts.job.kind)
    vectors = np.empty((len(texts.items), model.base.info.vector_width or 0), np.float32)

    async def run(start: int, prepared: PreparedPooling) -> None:
        embedded = await engine.submit_pooling(prepared).result()
        vectors[start : start + TEXTS_IN_A_JOB] = embedded.vectors
        progress.done += len(embedded.vectors)
        progress.tokens += embedded.tokens

    async def prepare(start: int) -> PreparedPooling:
        job = texts.job_of(start, start + TEXTS_IN_A_JOB)
        progress.checked = max(progress.checked, start + len(job.texts))
        return await engine.prepare_pooling(model, job, CALLER)

    await _check_then_run(range(0, len(vectors), TEXTS_IN_A_JOB), prepare, run, POOLING_JOBS_AT_ONCE)
    return vectors


async def _check_then_run(
    indices: range, prepare: Callable[[int], Awaitable[P]], run: Callable[[int, P], Awaitable[None]], window: int
) -> None:
    """Only the first window is kept from the check. The rest is prepared again, which keeps the memory flat."""
    kept: deque[P] = deque()
    for index in indices:
        prepared = await prepare(index)
        if len(kept) < window:
            kept.append(prepared)
    remaining = iter(indices)

    async def run_remaining() -> None:
        for index in remaining:
            await run(index, kept.popleft() if kept else await prepare(index))

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(len(kept)):
                group.create_task(run_remaining())
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__


async def _prepare(engine: AsyncEngine, model: ServedModel, prompts: Prompts, index: int) -> PreparedRequest:
    with _naming_the_prompt(prompts, index):
        return await engine.prepare(engine.validate(model, prompts.job_of(prompts.items[index]), CALLER))


@contextmanager
def _naming_the_prompt(prompts: Prompts, index: int) -> Iterator[None]:
    """A mistake in the fields shows at the first prompt, which is not to blame. Nor is any for a failed engine."""
    try:
        yield
    except ApiError as error:
        is_in_prompt = (error.param or "").startswith(("prompt", "messages"))
        is_shared = error.status == 503 or (error.status < 500 and index == 0 and not is_in_prompt)
        if is_shared or not prompts.is_list:
            raise
        named = ApiError(f"Prompt {index}: {error.message}", param=error.param, code=error.code)
        named.index = index
        raise named from None

"""From a model's name to a model that is ready to generate."""

import asyncio
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from heddle.api.job import Options, merged
from heddle.api.served import Description, ServedModel
from heddle.api.settings import Settings
from heddle.api.templates import Template
from heddle.core.errors import StartError, TemplateError
from heddle.core.machine import free_memory, usable_cores
from heddle.core.setup import Setup, check_weights_fit, stamp_of
from heddle.scheduler.cluster import Cluster
from heddle.scheduler.messages import Ready
from heddle.scheduler.supervisor import Supervisor

if TYPE_CHECKING:
    from heddle.core.tokenizer import Tokenizer

log = logging.getLogger("heddle")


async def start_model(settings: Settings, template: Template | None, engine: Supervisor) -> ServedModel:
    log.info("Opening %s", settings.model)
    setup = await asyncio.to_thread(read_setup, settings, engine.cluster)
    description, tokenizer = await asyncio.to_thread(_describe, setup, settings, template)
    setup = msgspec.structs.replace(setup, drawable=min(tokenizer.size, setup.drawable))
    ready = await load_engine(setup, engine)
    log.info("Context: %d tokens; the cache holds %d", ready.context, ready.cache_tokens)
    return ServedModel(msgspec.structs.replace(description, context=ready.context), tokenizer, engine)


async def load_engine(setup: Setup, engine: Supervisor) -> Ready:
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        stages: list[str] = []

        def show(stage: str, share: float) -> None:
            if stage not in stages:
                stages.append(stage)
                for finished in progress.task_ids:
                    progress.update(finished, total=1, completed=1)
                progress.add_task(stage, total=1 if share else None)
                if progress.disable:
                    log.info(stage)
            progress.update(progress.task_ids[-1], completed=share)

        ready = await engine.load(setup, show)
    log.info("Arithmetic: %s", ready.arithmetic)
    threads = "each has a GPU" if setup.device == "cuda" else f"threads on this host: {setup.threads}"
    log.info("Ranks: %d; hosts: %d; %s", engine.cluster.ranks, engine.cluster.hosts, threads)
    if setup.random_weights:
        log.warning("The weights are random, so answers mean nothing")
    return ready


def read_setup(settings: Settings, cluster: Cluster) -> Setup:
    """Checks all that it can before it downloads the weights."""
    from heddle.core import hub  # these imports take seconds, which other commands should not wait for

    model = str(settings.model)
    folder = hub.fetch_description(model, settings.revision)
    import torch

    from heddle.core import devices
    from heddle.core.config import read_architecture

    shape, local = read_architecture(folder), cluster.ranks_of(cluster.host)
    device, backend = devices.choose(settings.device, settings.backend, len(local))
    if (settings.max_context or 0) > shape.context:
        raise StartError(f"--max-context is {settings.max_context}, but the model's own limit is {shape.context}.")
    if cluster.ranks > shape.heads:
        raise StartError(f"--ranks is {cluster.ranks}, but each rank needs one of the model's {shape.heads} heads.")
    setup = Setup(
        folder=str(folder),
        threads=settings.threads or usable_cores(),
        architecture=shape,
        drawable=shape.vocabulary,
        backend=backend,
        device=device,
        max_running=settings.max_running,
        max_context=settings.max_context,
        cache_memory=settings.cache_memory and int(settings.cache_memory),
        random_weights=settings.random_weights,
    )
    if device == "cpu":
        check_weights_fit(setup, cluster.ranks, local, free_memory())
    else:  # to ask what is free would cost this process a share of it. Each rank does that.
        check_weights_fit(setup, cluster.ranks, local[:1], torch.cuda.get_device_properties(0).total_memory)
    if setup.random_weights:
        return setup
    hub.fetch_weights(model, folder)
    return msgspec.structs.replace(setup, stamp=stamp_of(folder))


def _describe(setup: Setup, settings: Settings, template: Template | None) -> tuple[Description, "Tokenizer"]:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would only compete with the engine's
    from heddle.core.config import read_generation_config
    from heddle.core.tokenizer import Tokenizer

    folder, shape = Path(setup.folder), setup.architecture
    tokenizer, generation = (
        Tokenizer(folder, shape.vocabulary if setup.random_weights else None),
        read_generation_config(folder),
    )
    if template and isinstance(template.render, str):
        try:
            tokenizer.check_template(template.render)
        except TemplateError as error:
            raise StartError(f"--chat-template {settings.chat_template} is not a valid template: {error}.") from None
    try:
        suggested = merged(settings, Options(temperature=0 if generation.do_sample is False else None), generation)
    except msgspec.ValidationError as error:
        raise StartError(f"generation_config.json in {folder} has a value out of range: {error}.") from None
    ends = [*generation.end_tokens, tokenizer.end_token]
    description = Description(
        name=settings.served_model_name or str(settings.model),
        context=shape.context,
        setup=setup,
        end_tokens=frozenset(token for token in ends if token is not None and 0 <= token < shape.vocabulary),
        flags=merged(settings),
        suggested=suggested,
        template=template,
        allow_request_templates=settings.allow_request_templates,
    )
    return description, tokenizer

"""From a model's name to a model that is ready to generate."""

import asyncio
import logging
import os
from typing import TYPE_CHECKING

import msgspec
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from heddle.api.job import Options, merged
from heddle.api.served import Description, ServedModel
from heddle.api.settings import Settings
from heddle.api.templates import Template
from heddle.core.errors import StartError, TemplateError
from heddle.core.machine import usable_cores
from heddle.core.setup import Setup, check_weights_fit
from heddle.scheduler.supervisor import Supervisor

if TYPE_CHECKING:
    from heddle.core.tokenizer import Tokenizer

log = logging.getLogger("heddle")


async def start_model(settings: Settings, template: Template | None, engine: Supervisor) -> ServedModel:
    log.info("Opening %s", settings.model)
    setup, description, tokenizer = await asyncio.to_thread(_read, str(settings.model), settings, template)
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
    log.info("Arithmetic: %s; %d threads", ready.arithmetic, setup.threads)
    log.info("Context: %d tokens; the cache holds %d", ready.context, ready.cache_tokens)
    return ServedModel(msgspec.structs.replace(description, context=ready.context), tokenizer, engine)


def _read(model: str, settings: Settings, template: Template | None) -> tuple[Setup, Description, "Tokenizer"]:
    """Checks all that it can before it downloads the weights."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would only compete with the engine's
    from heddle.core import hub  # these imports take seconds, which other commands should not wait for

    folder = hub.fetch_description(model, settings.revision)
    from heddle.core import config
    from heddle.core.tokenizer import Tokenizer

    shape, generation = config.read_architecture(folder), config.read_generation_config(folder)
    if (settings.max_context or 0) > shape.context:
        raise StartError(f"--max-context is {settings.max_context}, but the model's own limit is {shape.context}.")
    tokenizer = Tokenizer(folder)
    if template and isinstance(template.render, str):
        try:
            tokenizer.check_template(template.render)
        except TemplateError as error:
            raise StartError(f"--chat-template {settings.chat_template} is not a valid template: {error}.") from None
    setup = Setup(
        folder=str(folder),
        architecture=shape,
        drawable=min(tokenizer.size, shape.vocabulary),
        backend=settings.backend,
        threads=settings.threads or usable_cores(),
        max_running=settings.max_running,
        max_context=settings.max_context,
        cache_memory=settings.cache_memory and int(settings.cache_memory),
    )
    check_weights_fit(setup)
    try:
        suggested = merged(settings, Options(temperature=0 if generation.do_sample is False else None), generation)
    except msgspec.ValidationError as error:
        raise StartError(f"generation_config.json in {folder} has a value out of range: {error}.") from None
    hub.fetch_weights(model, folder)
    ends = [*generation.end_tokens, tokenizer.end_token]
    description = Description(
        name=settings.served_model_name or model,
        context=shape.context,
        architecture=shape,
        end_tokens=frozenset(token for token in ends if token is not None and 0 <= token < shape.vocabulary),
        flags=merged(settings),
        suggested=suggested,
        folder=folder,
        template=template,
        allow_request_templates=settings.allow_request_templates,
    )
    return setup, description, tokenizer

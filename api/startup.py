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
from heddle.api.preparation import read_setup
from heddle.api.served import Description, ServedModel
from heddle.api.settings import Settings
from heddle.api.templates import Template
from heddle.core.errors import StartError, TemplateError
from heddle.core.setup import Setup
from heddle.scheduler.messages import Ready
from heddle.scheduler.supervisor import Supervisor

if TYPE_CHECKING:
    from heddle.core.tokenizer import Tokenizer

SPARE_TOKENS = 1024  # by which a model and its own tokenizer may differ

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


def _describe(setup: Setup, settings: Settings, template: Template | None) -> tuple[Description, "Tokenizer"]:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would only compete with the engine's
    from heddle.core.models.config import read_generation_config
    from heddle.core.tokenizer import Tokenizer

    folder, shape = Path(setup.folder), setup.architecture
    tokenizer, generation = (
        Tokenizer(folder, shape.vocabulary if setup.random_weights else None),
        read_generation_config(folder),
    )
    if tokenizer.size > shape.vocabulary + SPARE_TOKENS or tokenizer.size < 0.95 * shape.vocabulary - SPARE_TOKENS:
        raise StartError(
            f"The tokenizer of {settings.tokenizer or settings.model} has {tokenizer.size} tokens, but the model has "
            f"{shape.vocabulary}: name its own with --tokenizer."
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

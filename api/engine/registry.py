"""From a model's name to a model that is ready to generate."""

import asyncio
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from heddle.api.config.settings import Settings
from heddle.api.engine.model import Description, ServedModel
from heddle.api.engine.resolve import named, resolve_model
from heddle.api.engine.types import Options, merged
from heddle.api.inputs.templates import Template, choose_template
from heddle.api.inputs.tools import ToolFormat
from heddle.core.config import WorkerConfig, weight_bytes
from heddle.core.errors import StartError, TemplateError
from heddle.scheduler.messages import Ready
from heddle.scheduler.multihost.cluster import Cluster
from heddle.scheduler.supervision.supervisor import Supervisor

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer

SPARE_TOKENS = 1024  # by which a model and its own tokenizer may differ

log = logging.getLogger("heddle")


def settings_of_each(settings: Settings, cluster: Cluster) -> list[Settings]:
    """An extra model takes none of the settings that describe the first."""
    if settings.extra_model and cluster.hosts > 1:
        raise StartError("--extra-model does not work over several hosts: serve that model by itself.")
    own = ("revision", "tokenizer", "quantize", "max_context", "cache_memory", "chat_template", "ranks")
    shared = replace(
        settings, lora=[], draft=settings.draft if settings.draft in ("off", "lookup") else None, **dict.fromkeys(own)
    )
    each = [
        settings,
        *(replace(shared, served_model_name=name, model=model) for name, model in map(named, settings.extra_model)),
    ]
    names = [one.served_model_name or one.model for one in each] + [named(entry)[0] for entry in settings.lora]
    if twice := [name for name in names if names.count(name) > 1]:
        raise StartError(f"Two models or adapters have the name {twice[0]}: give one another, as NAME={twice[0]}.")
    return each


async def start_models(
    each: list[Settings], templates: dict[str, Template], formats: dict[str, ToolFormat], engines: list[Supervisor]
) -> list[ServedModel]:
    """All are read before any is loaded, so that the first one's cache leaves room for the others."""
    opened, models = [], []
    for settings, engine in zip(each, engines, strict=True):
        template = choose_template(settings.chat_template, templates) if settings.chat_template else None
        log.info("Opening %s", settings.model)
        worker_config = await asyncio.to_thread(resolve_model, settings, engine.cluster)
        opened.append(await asyncio.to_thread(_describe, worker_config, settings, template, templates))
    worker_configs = [description.worker_config for description, _ in opened]
    for index, ((description, tokenizer), engine) in enumerate(zip(opened, engines, strict=True)):
        if len(each) > 1:
            log.info("Loading %s", description.name)
        # A GPU's cache is taken at once. A CPU's fills later, so to the next model it still looks free.
        caches = sum(
            not worker_config.model.pooler
            for worker_config in worker_configs[index if worker_configs[0].device == "cuda" else 0 :]
        )
        kept = sum(weight_bytes(worker_config, 1, range(1)) for worker_config in worker_configs[index + 1 :])
        worker_config = replace(worker_configs[index], memory_kept=kept, memory_share=1 / max(caches, 1))
        ready = await load_engine(
            replace(worker_config, tokenizer_size=min(tokenizer.size, worker_config.tokenizer_size)), engine
        )
        description = replace(description, context=ready.context, cache_tokens=ready.cache_tokens)
        models.append(model := ServedModel(description, tokenizer, engine))
        if description.kind == "generator":
            log.info("Context: %d tokens; the cache holds %d", ready.context, ready.cache_tokens)
            await model.encoder.study(formats)
            log.info("Tool calls: %s", model.encoder.manners.format_name or "no format")
        else:
            log.info(
                "Context: %d tokens, as %s",
                ready.context,
                "an embedder" if description.kind == "embedder" else "a reranker",
            )
    return models


async def load_engine(worker_config: WorkerConfig, engine: Supervisor) -> Ready:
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

        ready = await engine.load(worker_config, show)
    log.info("Arithmetic: %s", ready.arithmetic)
    if worker_config.speculates:
        drafts = {None: "", "itself": " and a coarse copy of the model", "model": " and the draft model"}
        log.info("Guesses ahead: from the prompt%s", drafts[ready.draft])
    threads = "each has a GPU" if worker_config.device == "cuda" else f"threads on this host: {worker_config.threads}"
    log.info("Ranks: %d; hosts: %d; %s", engine.cluster.ranks, engine.cluster.hosts, threads)
    if worker_config.random_weights:
        log.warning("The weights are random, so answers mean nothing")
    return ready


def _describe(
    worker_config: WorkerConfig, settings: Settings, template: Template | None, templates: dict[str, Template]
) -> tuple[Description, "Tokenizer"]:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would only compete with the engine's
    from heddle.core.models.hf_config import read_generation_config
    from heddle.core.tokenization.tokenizer import Tokenizer

    folder, shape = Path(worker_config.folder), worker_config.model
    tokenizer, generation = (
        Tokenizer(folder, shape.vocab_size if worker_config.random_weights else None),
        read_generation_config(folder),
    )
    if tokenizer.size > shape.vocab_size + SPARE_TOKENS or tokenizer.size < 0.95 * shape.vocab_size - SPARE_TOKENS:
        raise StartError(
            f"The tokenizer of {settings.tokenizer or settings.model} has {tokenizer.size} tokens, but the model has "
            f"{shape.vocab_size}: name its own with --tokenizer."
        )
    if isinstance(worker_config.draft, WorkerConfig) and not worker_config.random_weights:
        sample = "The draft's ids for 12 words, naïve or 漢字, have to be the same.\n"
        if Tokenizer(Path(worker_config.draft.folder), 1).encode_plain(sample) != tokenizer.encode_plain(sample):
            raise StartError(f"--draft {settings.draft} does not have the tokenizer of {settings.model}.")
    if not template and not tokenizer.has_template and (folder / "params.json").exists():  # Meta's folders have none
        template = templates.get("llama-2" if tokenizer.control_token("<|eot_id|>") is None else "llama-3")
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
        worker_config=worker_config,
        end_tokens=frozenset(token for token in ends if token is not None and 0 <= token < shape.vocab_size),
        flags=merged(settings),
        suggested=suggested,
        template=template,
        allow_request_templates=settings.allow_request_templates,
        adapters=[named(entry)[0] for entry in settings.lora],
    )
    return description, tokenizer

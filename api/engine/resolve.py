"""From a model's name to its files, and to all that the ranks need to know."""

import logging
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from heddle.api.config.settings import Settings
from heddle.core.config import DraftKind, WorkerConfig, check_weights_fit, stamp_of
from heddle.core.errors import StartError
from heddle.core.machine import free_memory, usable_cores
from heddle.core.models.config import ModelConfig
from heddle.core.weights.files import weight_files
from heddle.scheduler.multihost.cluster import Cluster

log = logging.getLogger("heddle")


def named(entry: str) -> tuple[str, str]:
    """NAME=THING, or a THING that is its own name."""
    name, _, thing = entry.partition("=")
    return (name.strip(), thing.strip()) if name and thing and not Path(entry).exists() else (entry, entry)


def resolve_model(settings: Settings, cluster: Cluster) -> WorkerConfig:
    """Checks all that it can before it downloads the weights."""
    from heddle.core.weights import hub  # these imports take seconds, which other commands should not wait for

    source = hub.locate(str(settings.model), settings.revision)
    import torch

    from heddle.core.backends import devices
    from heddle.core.models.hf_config import read_model_config
    from heddle.core.weights import adapter, conversion
    from heddle.core.weights.formats import gguf

    local = cluster.ranks_of(cluster.host)
    device, backend = devices.choose(settings.device, settings.backend, len(local))
    tokenizer = hub.fetch(settings.tokenizer, None, hub.DESCRIPTION) if settings.tokenizer else None
    adapters = [hub.fetch(named(entry)[1], None, ["adapter_*"]) for entry in settings.lora]
    adapters = [path.parent if path.is_file() else path for path in adapters]
    for path in adapters:
        adapter.read_config(path)
    if (folder := source.folder).joinpath(adapter.CONFIG).exists() and not (folder / "config.json").exists():
        raise StartError(f"{settings.model} is an adapter: serve its base model, with --lora NAME={settings.model}.")
    if not conversion.has_config(source):
        source.fetch_weights()
        folder = conversion.folder_for(source, tokenizer)
    shape = read_model_config(folder, settings.max_context, foreign=backend == "transformers")
    _check(settings, shape, cluster)
    bits = 16 if settings.random_weights else min(16, 9 * sum(source.weights.values()) / shape.parameters)
    if any(name.endswith(".gguf") for name in source.weights):
        bits, widened = gguf.survey(weight_files(folder))
        if widened:
            log.warning("Weights of the type %s are widened to 16 bits", " and ".join(widened))
    worker_config = WorkerConfig(
        folder=str(folder),
        adapters=[*map(str, adapters)],
        threads=settings.threads or usable_cores(),
        model=shape,
        tokenizer_size=shape.vocab_size,
        backend="transformers" if shape.transformers_parameters else backend,
        device=device,
        max_running=settings.max_running,
        max_context=settings.max_context,
        cache_memory=settings.cache_memory and int(settings.cache_memory),
        stored_bits=bits if bits > 1 else 16,  # no file is that small, unless it is a pointer or cut off
        quantize=settings.quantize,
        random_weights=settings.random_weights,
    )
    if worker_config.quantize == "w8a8":
        from heddle.core.backends.cpu.form import VNNI

        if worker_config.backend != "cpu" or not VNNI:
            raise StartError("--quantize w8a8 needs the CPU's kernels and a processor with VNNI: use --quantize int8.")
    worker_config = replace(worker_config, draft=_draft(settings, worker_config, cluster))
    if device == "cpu":
        check_weights_fit(worker_config, cluster.ranks, local, free_memory())
    else:  # to ask what is free would cost this process a share of it. Each rank does that.
        check_weights_fit(worker_config, cluster.ranks, local[:1], torch.cuda.get_device_properties(0).total_memory)
    if not worker_config.random_weights:
        source.fetch_weights()
    worker_config = replace(worker_config, folder=str(conversion.folder_for(source, tokenizer)))
    return replace(worker_config, stamp=stamp_of(worker_config))


def _draft(settings: Settings, worker_config: WorkerConfig, cluster: Cluster) -> DraftKind | WorkerConfig | None:
    if settings.draft in (None, "off", "lookup"):
        return cast(DraftKind | None, settings.draft)
    if not worker_config.speculates:
        raise StartError(f"--draft {settings.draft} is for models that generate on the CPU's own kernels.")
    if settings.draft == "self":
        if worker_config.bytes_per_weight <= 1:
            raise StartError("--draft self is a coarse copy of the model, which is coarse already: use --draft lookup.")
        return "self"
    if cluster.hosts > 1:
        raise StartError("--draft MODEL does not work over several hosts: use --draft self.")
    own = Settings(model=settings.draft, device="cpu", draft="off", random_weights=settings.random_weights)
    try:
        draft = resolve_model(own, cluster)
    except StartError as error:
        raise StartError(f"--draft takes off, lookup, self or a model. {error}") from None
    small, large = draft.model, worker_config.model
    if draft.backend != "cpu" or small.pooler:
        raise StartError(f"--draft {settings.draft} is a {small.family} model, which cannot be a draft.")
    if small.hidden > large.hidden or small.vocab_size > large.vocab_size:
        raise StartError(f"--draft {settings.draft} is wider than the model or has more tokens: name a smaller one.")
    return draft


def _check(settings: Settings, shape: ModelConfig, cluster: Cluster) -> None:
    if (settings.max_context or 0) > shape.context:
        raise StartError(f"--max-context is {settings.max_context}, but the model's own limit is {shape.context}.")
    if cluster.ranks > shape.heads:
        raise StartError(f"--ranks is {cluster.ranks}, but each rank needs one of the model's {shape.heads} heads.")
    asked = {"--ranks": cluster.ranks > 1, "--quantize": settings.quantize, "--lora": settings.lora}
    if shape.transformers_parameters and (flag := next(filter(asked.get, asked), None)):
        raise StartError(f"This {shape.family} model runs through transformers, which rules out {flag}.")
    if shape.pooler and settings.lora:
        raise StartError(f"--lora is for models that generate, and {settings.model} is an encoder.")

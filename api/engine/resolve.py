"""From a model's name to its files, and to the config that its workers load it with."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from heddle.api.config.settings import EngineSettings, split_name
from heddle.core.cache_layout import with_draft
from heddle.core.config import DraftKind, WorkerConfig
from heddle.core.distributed.sharding import max_ranks
from heddle.core.errors import StartError
from heddle.core.machine import free_memory, usable_cores
from heddle.core.models.config import ModelConfig
from heddle.core.weights.files import weight_files
from heddle.core.weights.memory import check_weights_fit
from heddle.core.weights.stamps import stamp_of
from heddle.scheduler.multihost.cluster import Cluster

if TYPE_CHECKING:
    from heddle.core.weights.hub import ModelSource

# The imports within functions take seconds, which other commands, and a misspelt model's error, should not wait for.

log = logging.getLogger("heddle")


def resolve_model(settings: EngineSettings, cluster: Cluster) -> WorkerConfig:
    """Checks all that it can before it downloads the weights."""
    from heddle.core.weights import hub

    source = hub.locate(str(settings.model), settings.revision)
    from heddle.core.backends import devices
    from heddle.core.models.hf_config import read_model_config

    device, backend = devices.choose(settings.device, settings.backend, len(cluster.ranks_of(cluster.host)))
    files = _ModelFiles(settings, source)
    model = read_model_config(files.config_folder(), settings.max_context, backend == "transformers")
    _check_pooling_is_known(source, model)
    _check_settings_fit(settings, model, cluster)
    config = WorkerConfig(
        folder=str(files.config_folder()),
        adapters=[str(folder.absolute()) for folder in files.adapters],
        threads=settings.threads or usable_cores(),
        model=model,
        tokenizer_size=model.vocab_size,
        backend="transformers" if model.transformers else backend,
        device=device,
        max_running=settings.max_running,
        max_context=settings.max_context,
        cache_memory=settings.cache_memory and int(settings.cache_memory),
        stored_bits=files.bits_per_weight(model),
        quantize=settings.quantize,
        random_weights=settings.random_weights,
    )
    _check_quantize(config)
    config = with_draft(config, _resolve_draft(settings, config, cluster))
    _check_memory(config, cluster)
    config = replace(config, folder=str(files.whole_folder().absolute()))  # a library's user may change directory
    return replace(config, stamp=stamp_of(config))


class _ModelFiles:
    """Downloads and converts each of them once, and as late as it can."""

    def __init__(self, settings: EngineSettings, source: "ModelSource") -> None:
        from heddle.core.weights import adapter, hub

        self._source = source
        self._random_weights = settings.random_weights
        self._whole_folder: Path | None = None
        self._tokenizer = hub.fetch(settings.tokenizer, None, hub.DESCRIPTION) if settings.tokenizer else None
        paths = [hub.fetch(split_name(entry)[1], None, ["adapter_*", *hub.DESCRIPTION]) for entry in settings.lora]
        self.adapters = [path.parent if path.is_file() else path for path in paths]
        for folder in self.adapters:
            adapter.read_config(folder)
        if (source.folder / adapter.CONFIG).exists() and not (source.folder / "config.json").exists():
            name = settings.model
            raise StartError(f"{name} is an adapter: serve its base model, with --lora NAME={name}.")

    def config_folder(self) -> Path:
        """One that has config.json. For GGUF and Meta's files, that is written from the weights."""
        from heddle.core.weights import conversion

        return self._source.folder if conversion.has_config(self._source) else self.whole_folder()

    def whole_folder(self) -> Path:
        """One that has the config, the tokenizer and the weights."""
        from heddle.core.weights import conversion

        if not self._whole_folder:
            if not self._random_weights or not conversion.has_config(self._source):
                self._source.fetch_weights()
            self._whole_folder = conversion.folder_for(self._source, self._tokenizer)
        return self._whole_folder

    def bits_per_weight(self, model: ModelConfig) -> float:
        """Once loaded. A GGUF file's header tells it, and otherwise it is estimated from the files' sizes."""
        from heddle.core.weights.formats import gguf

        if any(name.endswith(".gguf") for name in self._source.weights):
            bits, widened = gguf.survey(weight_files(self.config_folder()))
            if widened:
                log.warning("Weights of the type %s are widened to 16 bits", " and ".join(widened))
        elif self._random_weights:
            bits = 16
        else:
            bits = min(16, 9 * sum(self._source.weights.values()) / model.parameters)  # an eighth to spare
        return bits if bits > 1 else 16  # no file is that small, unless it is a pointer or cut off


def _check_pooling_is_known(source: "ModelSource", model: ModelConfig) -> None:
    """AutoModel caches none of an embedder's pooling files, and without them the vectors would be others."""
    is_embedder = model.pooler and model.pooler.pooling != "score"
    if is_embedder and source.repository and source.repository.may_hide("modules.json"):
        raise StartError(
            f"The cached copy of {source.repository.name} does not tell how it pools, and the hub cannot be asked: "
            f"start once online, or serve {source.folder} to take the mean of its tokens."
        )


def _check_quantize(config: WorkerConfig) -> None:
    if config.quantize == "w8a8":
        from heddle.core.backends.cpu.form import VNNI

        if not config.has_cpu_kernels or not VNNI:
            raise StartError("--quantize w8a8 needs the CPU's kernels and a processor with VNNI: use --quantize int8.")


def _check_memory(config: WorkerConfig, cluster: Cluster) -> None:
    import torch

    local_ranks = cluster.ranks_of(cluster.host)
    if config.device == "cpu":
        check_weights_fit(config, cluster.ranks, local_ranks, free_memory())
    else:  # to ask a GPU what is free would cost this process some of its memory, so only the workers ask
        check_weights_fit(config, cluster.ranks, local_ranks[:1], torch.cuda.get_device_properties(0).total_memory)


def _resolve_draft(settings: EngineSettings, config: WorkerConfig, cluster: Cluster) -> DraftKind | WorkerConfig | None:
    if settings.draft in (None, "off", "lookup"):
        return cast(DraftKind | None, settings.draft)
    if not config.speculates:
        raise StartError(f"--draft {settings.draft} is for models that generate on the CPU's own kernels.")
    if settings.draft == "self":
        if config.bytes_per_weight <= 1:
            raise StartError("--draft self is a coarse copy of the model, which is coarse already: use --draft lookup.")
        return "self"
    if cluster.hosts > 1:
        raise StartError("--draft MODEL does not work over several hosts: use --draft self.")
    draft_settings = EngineSettings(
        model=settings.draft, device="cpu", draft="off", random_weights=settings.random_weights
    )
    try:
        draft = resolve_model(draft_settings, cluster)
    except StartError as error:
        raise StartError(f"--draft takes off, lookup, self or a model. {error}") from None
    small, large = draft.model, config.model
    if draft.backend != "cpu" or small.pooler:
        raise StartError(f"--draft {settings.draft} is a {small.family} model, which cannot be a draft.")
    if small.hidden > large.hidden or small.vocab_size > large.vocab_size:
        raise StartError(f"--draft {settings.draft} is wider than the model or has more tokens: name a smaller one.")
    if small.recurrent_layers and not large.recurrent_layers:
        raise StartError(f"--draft {settings.draft} has recurrent layers, so it can draft only for a model with some.")
    return draft


def _check_settings_fit(settings: EngineSettings, model: ModelConfig, cluster: Cluster) -> None:
    if (settings.max_context or 0) > model.context:
        raise StartError(f"--max-context is {settings.max_context}, but the model's own limit is {model.context}.")
    if cluster.ranks > (heads := max_ranks(model)):
        raise StartError(f"--ranks is {cluster.ranks}, but each rank needs one of the model's {heads} heads.")
    asked = {"--ranks": cluster.ranks > 1, "--lora": settings.lora}
    for flag, is_asked in asked.items():
        if is_asked and model.transformers:
            raise StartError(f"This {model.family} model runs through transformers, which rules out {flag}.")
    if model.pooler and settings.lora:
        raise StartError(f"--lora is for models that generate, and {settings.model} embeds or reranks.")

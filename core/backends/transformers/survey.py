"""Learns from a config alone how a model will run, by a dry run of its code with stand-ins for its matrices."""

import logging
from collections import Counter
from typing import Any, NamedTuple

import torch
import transformers
from msgspec.structs import replace
from torch import nn

from heddle.core.backends.transformers import loading, paged
from heddle.core.backends.transformers.own_cache import OwnCacheModel
from heddle.core.backends.transformers.packed import LoadedMatrix, PackedWeight
from heddle.core.backends.transformers.products import SharedProducts
from heddle.core.backends.transformers.trial import Trial
from heddle.core.cache_layout import cache_groups
from heddle.core.errors import one_line
from heddle.core.models.config import LayerConfig, ModelConfig, OwnCache, TransformersConfig
from heddle.core.models.families.base import HFConfig
from heddle.core.weights.grouped import Weight

MAX_FLOATS = 2**20  # in a parameter that the dry run really holds
TOLERANCE = 1e-3
MEASURED_LENGTHS = 8, 20  # a window counts as growing without end, which errs on the safe side

log = logging.getLogger("heddle")


class _StandIn(NamedTuple):
    """A matrix in which each output is one of the inputs times a factor."""

    outputs: int
    inputs: int
    count: int
    seed: int


class _DryKernels:
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self) -> None:
        self.stored = Counter[int]()
        self.used = Counter[_StandIn]()  # the rows that each matrix has multiplied

    def matrix(self, parts: list[Weight], count: int) -> Any:
        raise NotImplementedError("A dry run has no weights.")

    def multiply(self, x: torch.Tensor, matrix: _StandIn, choices: torch.Tensor | None) -> torch.Tensor:
        self.used[matrix] += len(x)
        outputs = torch.arange(matrix.outputs) + matrix.seed
        return x[:, outputs * 7919 % matrix.inputs] * (0.7 * outputs.cos())

    def look_up(self, ids: torch.Tensor, table: _StandIn) -> torch.Tensor:
        return torch.outer(ids % 1009 + 1, torch.arange(table.inputs) + table.seed).sin()

    def progress(self) -> int:
        return 0


@torch.no_grad()
def surveyed(config: ModelConfig, hf_config: HFConfig) -> ModelConfig:
    """Adds the layers, the sizes and the kind of cache. Raises ValueError if transformers cannot run the model."""
    transformers.logging.set_verbosity_error()
    kind = loading.model_class(hf_config, config.pooler and config.pooler.pooling)
    kernels = _DryKernels()
    products = SharedProducts(kernels)
    matrices: list[LoadedMatrix] = []

    def stand_in(module: nn.Module, name: str, shape: torch.Size, transposed: bool) -> PackedWeight:
        outputs, inputs = reversed(shape[-2:]) if transposed else shape[-2:]
        count = shape[0] if len(shape) == 3 else None
        matrix = _StandIn(outputs, inputs, count or 1, seed=1 + len(matrices))
        matrices.append(LoadedMatrix(products, matrix, outputs, inputs, count))
        return PackedWeight.of(matrices[-1], transposed)

    try:
        model = loading.model_without_checkpoint(kind, hf_config, products, stand_in, MAX_FLOATS)
        if config.pooler:
            model(input_ids=torch.arange(10, 14)[None])
            return replace(config, transformers=_sizes(model, matrices, kernels.used, rows=4))
        trial = Trial(model, config.vocab_size, kernels.device)
        sizes = _sizes(model, matrices, kernels.used, rows=sum(map(len, trial.tokens)))
    except Exception as error:
        raise ValueError(f"transformers' own {kind.__name__} fails on it ({one_line(error)[:200]})") from None
    config = replace(config, transformers=sizes)
    own_attention = model.config.get_text_config()._attn_implementation
    if paged_config := _paged_config(config, model, trial):
        return paged_config
    model.config.get_text_config()._attn_implementation = own_attention
    return replace(config, transformers=replace(sizes, own_cache=_own_cache(model, products, trial.tokens[0])))


def _sizes(
    model: loading.Model, matrices: list[LoadedMatrix], used: Counter[_StandIn], rows: int
) -> TransformersConfig:
    """A matrix that the model reads by other means than a matmul is kept in floats too."""
    floats = sum(each.numel() for each in model.parameters() if not isinstance(each, PackedWeight))
    unpacked = [each for each in matrices if each.unpacked is not None]
    multiplied = [each.matrix for each in matrices if each.unpacked is None]
    return TransformersConfig(
        parameters=floats + sum(each.outputs * each.inputs * (each.count or 1) for each in matrices),
        float_parameters=floats + sum(each.outputs * each.inputs * (each.count or 1) for each in unpacked),
        active_parameters=sum(each.outputs * each.inputs * used[each] for each in multiplied) // rows or floats,
    )


def _paged_config(config: ModelConfig, model: loading.Model, trial: Trial) -> ModelConfig | None:
    try:
        layers = paged.attention_layers(model, torch.tensor(trial.tokens[0]))
        config = replace(config, layers=[LayerConfig(layer) for layer in layers])
        groups = cache_groups(config)
        attention = paged.TorchAttention(config, trial.capacity(groups), torch.device("cpu"), torch.float32)
        if not trial.difference(paged.PagedModel(model, attention), groups) < TOLERANCE:
            raise ValueError("it keeps more between steps than keys and values")
    except Exception as error:
        log.debug("A %s model does not fit the paged KV cache: %s", config.family, one_line(error))
        return None
    return config


def _own_cache(model: loading.Model, products: SharedProducts, tokens: list[int]) -> OwnCache:
    short, long = MEASURED_LENGTHS
    try:
        short_bytes, long_bytes = (OwnCacheModel(model, products).cache_bytes(tokens[:n]) for n in MEASURED_LENGTHS)
    except Exception:  # it cannot make a cache, so it will run without one
        return OwnCache(0, 0)
    token_bytes = max(0, -(-(long_bytes - short_bytes) // (long - short)))
    return OwnCache(token_bytes, state_bytes=max(0, short_bytes - short * token_bytes))

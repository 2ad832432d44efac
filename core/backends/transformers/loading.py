"""Builds transformers' model with packed parameters: from a checkpoint, one matrix at a time, or with none."""

import copy
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from heddle.core.backends.transformers.packed import LoadedMatrix, PackedWeight
from heddle.core.backends.transformers.products import SharedProducts
from heddle.core.backends.transformers.stored import Parts, StoredWeight
from heddle.core.config import Quantize
from heddle.core.errors import StartError, one_line
from heddle.core.models.families.base import HFConfig
from heddle.core.weights.checkpoint import Checkpoint
from heddle.core.weights.grouped import equal
from heddle.core.weights.source import ready_to_pack

MIN_PACKED_SIDE = 32  # the kernels pad a matrix to this
NARROW_OUTPUTS = 512  # a matrix with fewer is mostly a router or a gate, which --quantize leaves 8 bits

Model = Any  # transformers' PreTrainedModel


def model_class(hf_config: HFConfig, pooling: str | None) -> Any:
    """A model that also sees is served for its text."""
    if pooling:
        mappings = [
            transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING if pooling == "score" else transformers.MODEL_MAPPING
        ]
    else:
        mappings = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    for mapping in mappings:
        if type(hf_config) in mapping:
            return mapping[type(hf_config)]
    task = "pools text" if pooling else "generates from text"
    raise ValueError(f"transformers has no class that {task} for the model_type {hf_config.model_type!r}")


def _config_for(kind: Any, hf_config: HFConfig) -> HFConfig:
    """Heddle reads a quantized checkpoint itself. SDPA would pass over a cap on attention's scores."""
    hf_config = copy.deepcopy(hf_config)
    text_config = hf_config.get_text_config()
    for each in hf_config, text_config:
        vars(each).pop("quantization_config", None)
    if kind.config_class is type(text_config):
        hf_config = text_config
    hf_config._experts_implementation = "batched_mm"  # whose two operations `PackedWeight` serves
    if getattr(text_config, "attn_logit_softcapping", None):
        hf_config._attn_implementation = "eager"
    return hf_config


def _orientation(module: nn.Module, name: str, shape: torch.Size, vocab_size: int) -> bool | None:
    """Whether a parameter that is to be packed has its inputs first. None for any other parameter."""
    if len(shape) not in (2, 3) or min(shape[-2:]) < MIN_PACKED_SIDE:
        return None
    if len(shape) == 3:
        is_experts = hasattr(module, "is_transposed") or type(module).__name__.endswith("Experts")
        return getattr(module, "is_transposed", name != "weight") if is_experts else None
    if name != "weight":
        return None
    if isinstance(module, nn.Embedding):
        return False if shape[0] >= vocab_size else None  # a table of positions is small, and is often sliced
    return isinstance(module, Conv1D) if isinstance(module, nn.Linear | Conv1D) else None


def _parameter(weight: torch.Tensor) -> nn.Parameter:
    parameter = nn.Parameter(weight, requires_grad=False)
    parameter._is_hf_initialized = True  # type: ignore[attr-defined]
    return parameter


class _Packer:
    def __init__(self, products: SharedProducts, quantize: Quantize | None, vocab_size: int) -> None:
        self._products = products
        self._quantize = quantize
        self._vocab_size = vocab_size
        self._first_table: tuple[Parts, LoadedMatrix] | None = None

    def replace(self, module: nn.Module, name: str, weight: torch.Tensor | None) -> nn.Parameter | None:
        """torch calls this whenever a parameter is set."""
        if weight is None or weight.is_meta or isinstance(weight, PackedWeight):
            return None
        if (expected := getattr(module, name, None)) is not None and expected.shape != weight.shape:
            return None  # transformers is at work, or reports it
        transposed = _orientation(module, name, weight.shape, self._vocab_size)
        if transposed is None:
            return _parameter(self.floats(weight))
        stored = weight if isinstance(weight, StoredWeight) else _stored(weight.detach(), weight.dtype)
        matrices = stored.transposed_matrices() if transposed else stored.matrices
        return _parameter(PackedWeight.of(self._load(matrices, is_stack=weight.ndim == 3), transposed))

    def floats(self, weight: torch.Tensor) -> torch.Tensor:
        """A copy, since a view would keep its file mapped."""
        weight = weight.floats() if isinstance(weight, StoredWeight) else weight
        return weight.detach().to(self._products.kernels.device, copy=True)

    def _load(self, matrices: list[Parts], is_stack: bool) -> LoadedMatrix:
        first = matrices[0]
        outputs, inputs = sum(part.shape[0] for part in first), first[0].shape[1]
        is_table = not is_stack and outputs >= self._vocab_size and len(first) == 1
        if is_table and self._first_table:  # some checkpoints hold a tied table twice
            [earlier], loaded = self._first_table
            if earlier.shape == first[0].shape and equal(earlier, first[0]):
                return loaded
        min_bits = 8 if is_table or (outputs < NARROW_OUTPUTS and not is_stack) else 4
        parts = [part for matrix in matrices for part in ready_to_pack(matrix, self._quantize, min_bits)]
        matrix = self._products.kernels.matrix(parts, len(matrices))
        loaded = LoadedMatrix(self._products, matrix, outputs, inputs, len(matrices) if is_stack else None)
        if is_table and not self._first_table:
            self._first_table = first, loaded
        return loaded


def _stored(weight: Any, dtype: torch.dtype) -> StoredWeight:
    is_stack = len(weight.shape) == 3
    matrices = [[weight[index]] for index in range(weight.shape[0])] if is_stack else [[weight]]
    return StoredWeight.of(matrices, is_stack, dtype)


class _Unread:
    """transformers reads a tensor of a checkpoint by slicing it."""

    def __init__(self, checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> None:
        self._checkpoint = checkpoint
        self._name = name
        self._dtype = dtype

    def __getitem__(self, whole: Any) -> torch.Tensor:
        weight = self._checkpoint.take_whole(self._name)
        is_small = len(weight.shape) not in (2, 3) or min(weight.shape[-2:]) < MIN_PACKED_SIDE
        if isinstance(weight, torch.Tensor) and (is_small or not weight.is_floating_point()):
            return weight
        return _stored(weight, self._dtype)


def load_model(
    kind: Any,
    hf_config: HFConfig,
    folder: Path,
    products: SharedProducts,
    quantize: Quantize | None,
    on_progress: Callable[[float], None],
) -> Model:
    """transformers renames and joins the checkpoint's tensors as usual, and each is packed as it is set."""
    dtype = products.kernels.dtype
    checkpoint = Checkpoint.as_stored(folder, on_progress=on_progress)
    tensors = {name: _Unread(checkpoint, name, dtype) for name in checkpoint}
    packer = _Packer(products, quantize, hf_config.get_text_config().vocab_size)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # its threads would read the whole checkpoint ahead
    options = dict(config=_config_for(kind, hf_config), dtype=dtype, use_kernels=False, ignore_mismatched_sizes=True)
    with nn.modules.module.register_module_parameter_registration_hook(packer.replace):
        try:
            model, report = kind.from_pretrained(None, state_dict=tensors, output_loading_info=True, **options)
        except (StartError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise StartError(f"transformers cannot load the weights in {folder}: {one_line(error)[:300]}.") from None
    for name, found, expected in sorted(report["mismatched_keys"]):
        shapes = f"has the shape {tuple(found)}, but the model's config implies {tuple(expected)}"
        raise StartError(f"{name} in {folder} {shapes}.")
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise StartError(f"The checkpoint in {folder} lacks the tensor {missing[0]}.")
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, packer.floats(buffer))
    return model.eval()


def random_model(kind: Any, hf_config: HFConfig, products: SharedProducts, quantize: Quantize | None) -> Model:
    packer = _Packer(products, quantize, hf_config.get_text_config().vocab_size)

    def random_matrix(module: nn.Module, name: str, shape: torch.Size, transposed: bool) -> Any:
        weight = torch.empty(shape, dtype=torch.bfloat16).normal_(0, shape[-2 if transposed else -1] ** -0.5)
        return packer.replace(module, name, weight)

    return model_without_checkpoint(kind, hf_config, products, random_matrix)


def model_without_checkpoint(
    kind: Any,
    hf_config: HFConfig,
    products: SharedProducts,
    make_matrix: Callable[[nn.Module, str, torch.Size, bool], torch.Tensor],
    max_floats: float = math.inf,
) -> Model:
    """The parameters that are not packed get transformers' initial values, or beyond `max_floats` one value for all."""
    dtype, device = products.kernels.dtype, products.kernels.device
    with torch.device("meta"):
        model = kind._from_config(_config_for(kind, hf_config), dtype=dtype)
    vocab_size = hf_config.get_text_config().vocab_size
    places = [(module, *each) for module in model.modules() for each in module.named_parameters("", False, False)]
    later = []
    made: dict[torch.Tensor, torch.Tensor] = {}  # tied parameters stay tied
    for module, name, meta in places:
        transposed = _orientation(module, name, meta.shape, vocab_size)
        if transposed is not None or meta.numel() > max_floats:
            later.append((module, name, meta, transposed))
        else:
            real = nn.Parameter(torch.zeros_like(meta, device=device), requires_grad=False)
            setattr(module, name, made.setdefault(meta, real))
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.zeros_like(buffer, device=device))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model.initialize_weights()
        for module, name, meta, transposed in later:
            if meta not in made and transposed is None:
                made[meta] = _parameter(torch.full((), 0.01, dtype=meta.dtype).expand(meta.shape))
            elif meta not in made:
                made[meta] = _parameter(make_matrix(module, name, meta.shape, bool(transposed)))
            setattr(module, name, made[meta])
    return model.eval()

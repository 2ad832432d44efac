"""Loads transformers' image processor, and its model without the parts that are for text."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from PIL import Image
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from heddle.core.backends.transformers import loading
from heddle.core.backends.transformers.products import SharedProducts
from heddle.core.config import WorkerConfig
from heddle.core.errors import StartError
from heddle.core.models.hf_config import read_hf_config
from heddle.core.vision.families import VISION_FAMILIES
from heddle.core.vision.families.base import HFConfig, Processor
from heddle.core.weights.checkpoint import Checkpoint

_OTHER_MODULES = "language_model", "text_model", "lm_head", "audio_tower", "embed_audio"


def load_processor(folder: Path) -> Processor:
    hf_config = read_hf_config(folder)
    family = VISION_FAMILIES[hf_config.model_type]
    kind = getattr(transformers, f"{family.processors[0]}ImageProcessorPil")
    try:
        fields, _ = kind.get_image_processor_dict(folder)
    except OSError:
        raise ValueError("no preprocessor_config.json or processor_config.json describes an image processor") from None
    stated = fields.get("image_processor_type")
    if stated and stated.partition("ImageProcessor")[0] not in family.processors:
        raise ValueError(f"its image processor is {stated}, which is not this family's")
    return kind.from_dict(fields | family.processor_options(hf_config))


def try_processor(processor: Processor) -> None:
    """Some settings fail only once there is an image."""
    processor(images=Image.new("RGB", (48, 32)), return_tensors="pt")


def check_checkpoint(folder: Path, only_tower: bool = False) -> None:
    """Raises a StartError unless the weights have each tensor of the tower, in a form that it can be loaded from.

    With `only_tower`, they may have no other.
    """
    checkpoint = Checkpoint.as_stored(folder)
    with _only_vision(read_hf_config(folder)) as (kind, config):
        model = loading.meta_model(kind, config, torch.float32)
    expected = model.state_dict()
    if only_tower and (unused := [name for name in checkpoint if name not in expected]):
        raise StartError(f"The vision tower has no place for {unused[0]} in {folder}.")
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    stored = {rename_source_key(name, renamings, [], model.base_model_prefix, expected)[0]: name for name in checkpoint}
    stored |= {name: name for name in checkpoint}
    for name, tensor in expected.items():
        if name not in stored:
            raise StartError(f"The checkpoint in {folder} lacks the vision tower's tensor {name}.")
        weight = checkpoint.peek(stored[name])
        if weight.shape != tensor.shape:
            shapes = f"has the shape {tuple(weight.shape)}, but the model's config implies {tuple(tensor.shape)}"
            raise StartError(f"{stored[name]} in {folder} {shapes}.")
        if isinstance(weight, torch.Tensor) and weight.element_size() == 1:
            raise StartError(f"{stored[name]} in {folder} is {weight.dtype}, and has no scales that are served.")


def load_tower(worker_config: WorkerConfig, hf_config: HFConfig, products: SharedProducts) -> loading.Model:
    """The model's `get_image_features` is all that works."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with _only_vision(hf_config) as (kind, config):
        if worker_config.random_weights:
            return loading.random_model(kind, config, products, None).model
        return loading.load_model(kind, config, Path(worker_config.folder), products, None, lambda share: None).model


def count_parameters(hf_config: HFConfig) -> int:
    with _only_vision(hf_config) as (kind, config):
        return loading.meta_model(kind, config, torch.float32).num_parameters()


@contextmanager
def _only_vision(hf_config: HFConfig) -> Iterator[tuple[type, HFConfig]]:
    """The model's class and config. Within the block it is built without its other modules."""

    def without_others(parent: nn.Module, name: str, module: nn.Module) -> nn.Module | None:
        return nn.Identity() if name in _OTHER_MODULES else None

    config = copy.deepcopy(hf_config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    with nn.modules.module.register_module_module_registration_hook(without_others):  # type: ignore[arg-type]
        yield transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], config

"""Loads transformers' image processor, and its model without the parts that are for text."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from heddle.core.backends.transformers import loading
from heddle.core.backends.transformers.products import SharedProducts
from heddle.core.config import WorkerConfig
from heddle.core.vision.families.base import HFConfig, Processor

_OTHER_MODULES = "language_model", "text_model", "lm_head", "audio_tower", "embed_audio"


def load_processor(folder: Path) -> Processor:
    return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)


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
    with nn.modules.module.register_module_module_registration_hook(without_others):
        yield transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], config

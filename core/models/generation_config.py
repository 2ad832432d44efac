"""Reads a model's `generation_config.json`."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from heddle.core.weights.files import read_json


class GenerationConfig(msgspec.Struct, frozen=True):
    """How the model's authors suggest sampling from it."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    suppress_tokens: list[int] | None = None  # Gemma 4 12B would write its markers for images and audio

    @property
    def end_tokens(self) -> list[int]:
        if isinstance(self.eos_token_id, int):
            return [self.eos_token_id]
        return self.eos_token_id or []


class _ModelsGenerationConfig(GenerationConfig, frozen=True):
    """As `config.json` has it. A multimodal model, such as Qwen3.5, may name its end token only for its text model."""

    text_config: GenerationConfig | None = None


def read_generation_config(folder: Path) -> GenerationConfig:
    """As in transformers, `config.json` stands in where the model has no `generation_config.json`."""
    file = folder / "generation_config.json"
    if file.exists():
        return read_json(file, GenerationConfig)
    config = read_json(folder / "config.json", _ModelsGenerationConfig)
    if config.eos_token_id is None and config.text_config:
        return replace(config, eos_token_id=config.text_config.eos_token_id)
    return config

"""Reads `config.json` and `generation_config.json`."""

from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from msgspec.structs import replace

from heddle.core.errors import StartError, one_line
from heddle.core.models import families, sentence
from heddle.core.models.config import ModelConfig
from heddle.core.weights.files import read_json
from heddle.core.weights.formats import packed


class GenerationConfig(msgspec.Struct, frozen=True):
    """How the model's authors suggest sampling from it."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    @property
    def end_tokens(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


def read_model_config(folder: Path, max_context: int | None = None, foreign: bool = False) -> ModelConfig:
    """A model of a family that we lack is `foreign` in any case."""
    fields = read_json(file := folder / "config.json", dict[str, Any])
    if (family := str(fields.get("model_type"))) not in transformers.CONFIG_MAPPING:
        raise StartError(
            f"{file} has the model_type {family!r}, which transformers lacks. No code from a model is run."
        )
    packed.check_method(fields.get("quantization_config") or {}, file)
    try:
        whole = transformers.CONFIG_MAPPING[family].from_dict(fields)
        if whole.is_encoder_decoder:
            raise ValueError("it has both an encoder and a decoder")
        config = whole.get_text_config()
        if sentence.is_encoder(folder, config, type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING):
            return _encoder(folder, config, foreign or config.model_type not in families.ENCODERS)
        if foreign or config.model_type not in families.DECODERS:
            shape = _foreign(whole, transformers.AutoModelForCausalLM)
            return replace(shape, context=families.context_of(config, None))
        return families.decoder(config, max_context)
    except StartError:
        raise
    except families.Unsupported as error:
        raise StartError(f"{file} does not fit our kernels, since {error}: try --backend transformers.") from None
    except Exception as error:  # transformers' validators raise errors of many kinds
        raise StartError(f"{file} cannot be served: {one_line(error)[:400]}.") from None


def read_generation_config(folder: Path) -> GenerationConfig:
    """As in transformers, `config.json` stands in where the model has no `generation_config.json`."""
    file = folder / "generation_config.json"
    return read_json(file if file.exists() else folder / "config.json", GenerationConfig)


def _encoder(folder: Path, config: Any, foreign: bool) -> ModelConfig:
    shape = _foreign(config, transformers.AutoModel) if foreign else families.encoder(config)
    encoding, limit = sentence.read_encoding(folder, config)
    first = families.ENCODERS.get(config.model_type, lambda config: 0)(config)
    encoding = replace(encoding, types=getattr(config, "type_vocab_size", 0) or 1, positions=(first, shape.context))
    return replace(shape, pooler=encoding, context=min(limit, shape.context - first))


def _foreign(config: Any, kind: Any) -> ModelConfig:
    if getattr(config, "quantization_config", None):
        raise ValueError(f"it is quantized, which only these families may be: {', '.join(families.DECODERS)}")
    fields = families.common_fields(config.get_text_config())
    with torch.device("meta"):
        return ModelConfig(**fields, inner=0, transformers_parameters=kind.from_config(config).num_parameters())

"""Reads an mmproj file, which has a GGUF model's vision tower, as transformers' configs and tensors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from heddle.core.errors import StartError, one_line
from heddle.core.weights.files import Tensors, read_json, weight_files
from heddle.core.weights.formats.gguf.architectures.base import Fields, Names
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.formats.gguf.projectors import PROJECTORS
from heddle.core.weights.formats.gguf.projectors.base import Mmproj, Projector
from heddle.core.weights.formats.gguf.tensors import lazy
from heddle.core.weights.grouped import dequantized

_LAYER = re.compile(r"(?:(?<=\.blk\.)|(?<=\.deepstack\.))\d+")
_SWAPPED = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
_MLP = re.compile("|".join(_SWAPPED))


def json_files(file: Path, text_folder: Path) -> dict[str, Fields]:
    """`config.json` of the whole model, and `preprocessor_config.json`. `text_folder` is the text model's own."""
    model = GGUFModel(weight_files(text_folder))
    text_config = read_json(text_folder / "config.json", dict[str, Any])
    with _opened(file) as (mmproj, projector):
        _check_fit(mmproj, projector, model)
        fields = projector.config_fields(mmproj, model)
        config = fields | {
            "model_type": projector.model_types[model.architecture],
            "text_config": text_config | fields.get("text_config", {}),
            "tie_word_embeddings": text_config["tie_word_embeddings"],
            projector.image_token_field: _token_id(projector.image_token, text_folder, text_config["vocab_size"]),
        }
        return {"config.json": config, "preprocessor_config.json": projector.processor_fields(mmproj)}


def open_tensors(file: Path) -> Tensors:
    """A tower keeps 16 bits, so quantized tensors are widened."""
    with _opened(file) as (mmproj, projector):
        tensors = {name: lazy(info).then(dequantized) for name, info in mmproj.tensors.items()}
        if mmproj.has_swapped_mlp:
            tensors = {_MLP.sub(lambda found: _SWAPPED[found[0]], name): each for name, each in tensors.items()}
        projector.restore(mmproj, tensors)
        return {_transformers_name(name, projector.names): tensor for name, tensor in tensors.items()}


@contextmanager
def _opened(file: Path) -> Iterator[tuple[Mmproj, Projector]]:
    """The block may take the keys at their word, though a file may have a text for a number, or 0 for a count."""
    mmproj = Mmproj(file)
    try:
        if mmproj.get("general.architecture") != "clip" or not mmproj.get("has_vision_encoder"):
            raise ValueError("it has no vision tower")
        if (kind := mmproj.get("projector_type")) not in PROJECTORS:
            raise ValueError(f"its projector type is {kind!r}, and only {', '.join(PROJECTORS)} are served")
        yield mmproj, PROJECTORS[kind]
    except (TypeError, ValueError, LookupError, ArithmeticError, RuntimeError) as error:
        raise StartError(f"{file} cannot be the model's mmproj: {one_line(error)[:300]}.") from None


def _check_fit(mmproj: Mmproj, projector: Projector, model: GGUFModel) -> None:
    if model.architecture not in projector.model_types:
        wanted = " or ".join(projector.model_types)
        raise ValueError(f"it is for the architecture {wanted}, and the model's is {model.architecture}")
    width = model["embedding_length"]
    if (mmproj.get("projection_dim") or width) != width:
        raise ValueError(f"it is for a hidden size of {mmproj['projection_dim']}, and the model's is {width}")
    if model.get("pooling_type"):
        raise ValueError("a model that embeds or reranks takes no images")


def _token_id(text: str, folder: Path, vocab_size: int) -> int:
    for token in read_json(folder / "tokenizer.json", dict[str, Any])["added_tokens"]:
        if token["content"] == text and token["id"] < vocab_size:
            return int(token["id"])
    raise ValueError(f"the model's vocabulary lacks the token {text}")


def _transformers_name(name: str, names: Names) -> str:
    """An unknown name stays as it is, so that it is refused as the file spells it."""
    layers = _LAYER.findall(name)
    pattern = _LAYER.sub("{}", name)
    stem, _, suffix = pattern.rpartition(".")
    if pattern in names:
        return names[pattern].format(*layers)
    return f"{names[stem].format(*layers)}.{suffix}" if stem in names else name

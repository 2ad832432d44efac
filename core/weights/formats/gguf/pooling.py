"""Decoders that embed or rerank, such as Qwen3-Embedding and Qwen3-Reranker."""

from typing import Any

import torch
from gguf import PoolingType

from heddle.core.models.families import qwen3
from heddle.core.weights.files import Tensors
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.grouped import Weight, dequantized

_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
_HEAD = "cls.output.weight"


def json_files(model: GGUFModel, config: dict[str, Any]) -> dict[str, Any]:
    """The files that say the same as `pooling_type`. As by llama.cpp's server, an embedding is normalized."""
    pooling = model.get("pooling_type")
    if not pooling:
        return {}
    if pooling == PoolingType.RANK and model.architecture == "qwen3":
        return _reranker_files(model, config)
    if pooling not in _MODES:
        raise model.refusal("pooling_type")
    modules = [dict(path=path, type=f"sentence_transformers.models.{kind}") for kind, path in _MODULES.items()]
    return {"modules.json": modules, "1_Pooling/config.json": dict(pooling_mode=_MODES[pooling])}


def _reranker_files(model: GGUFModel, config: dict[str, Any]) -> dict[str, Any]:
    """A classifier. Its prompt is the file's own, or else, if it scores "yes" against "no", Qwen3-Reranker's."""
    has_labels = model.shape(_HEAD)[:-1] not in ((), (1,))
    if has_labels and model.get("classifier.output_labels") != ["yes", "no"]:
        raise model.refusal("classifier.output_labels")
    config = config | dict(architectures=["Qwen3ForSequenceClassification"], num_labels=1)
    prompt = model.get("tokenizer.chat_template.rerank")
    if prompt and prompt != _qwens_prompt():
        return {"config.json": config, "sentence_bert_config.json": dict(modality_config=dict(message={}))}
    return {"config.json": config | dict(is_original_qwen3_reranker=bool(prompt or has_labels))}


def _qwens_prompt() -> str:
    """As llama.cpp's converter writes it. Our template for it also takes a request's instruction."""
    import jinja2  # workers import this package too

    messages = [dict(role=role, content=f"{{{role}}}") for role in ("query", "document")]
    return jinja2.Template(qwen3.RERANKER_TEMPLATE).render(messages=messages)


def restore_head(model: GGUFModel, tensors: Tensors) -> None:
    if not model.get("pooling_type"):
        return
    tensors.pop("lm_head.weight", None)
    if _HEAD in tensors:
        tensors["score.weight"] = tensors.pop(_HEAD).then(_score_row)


def _score_row(head: Weight) -> torch.Tensor:
    """The softmax of "yes" against "no" is the sigmoid of their difference."""
    rows = torch.atleast_2d(dequantized(head).float())
    return rows[:1] - rows[1:] if len(rows) == 2 else rows

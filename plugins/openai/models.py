"""`/v1/models`: lists the served models and their LoRA adapters."""

from typing import Literal

from msgspec import Struct

from heddle.api.plugin import Call, Model


class ModelCard(Struct):
    id: str
    created: int
    max_model_len: int  # the context length, under the name that vLLM's clients read
    object: Literal["model"] = "model"
    owned_by: str = "heddle"


class ModelList(Struct):
    data: list[ModelCard]
    object: Literal["list"] = "list"


def _card(model: Model) -> ModelCard:
    return ModelCard(model.name, model.created, model.context)


async def list_models(call: Call[None]) -> ModelList:
    """List the served models."""
    return ModelList([_card(model) for model in call.models()])


async def show_model(call: Call[None]) -> ModelCard:
    """Describe one model."""
    return _card(call.model(call.http.match_info["name"]))

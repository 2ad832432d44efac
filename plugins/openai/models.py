"""`/v1/models`: lists the served models and their LoRA adapters, for OpenAI's clients and for Anthropic's."""

from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from heddle.api.plugin import Call, Model


class Architecture(Struct):
    input_modalities: list[Literal["text", "image"]]


class ModelCard(Struct, kw_only=True):
    id: str
    created: int
    max_model_len: int  # the context length, under the name that vLLM's clients read
    architecture: Architecture  # as OpenRouter's clients read it
    object: Literal["model"] = "model"
    owned_by: str = "heddle"
    # Anthropic's fields.
    type: Literal["model"] = "model"
    display_name: str
    created_at: datetime
    lifecycle: Literal["active"] = "active"
    max_input_tokens: int
    max_tokens: int


class ModelList(Struct, kw_only=True):
    data: list[ModelCard]
    object: Literal["list"] = "list"
    # Anthropic's clients read a list in pages. This one page has every model.
    has_more: bool = False
    first_id: str | None = None
    last_id: str | None = None


def _card(model: Model) -> ModelCard:
    return ModelCard(
        id=model.name,
        created=model.created,
        max_model_len=model.context,
        architecture=Architecture(["text", "image"] if model.sees_images else ["text"]),
        display_name=model.name,
        created_at=datetime.fromtimestamp(model.created, UTC),
        max_input_tokens=model.context,
        max_tokens=model.context,
    )


async def list_models(call: Call[None]) -> ModelList:
    """List the served models."""
    cards = [_card(model) for model in call.models()]
    return ModelList(data=cards, first_id=cards[0].id, last_id=cards[-1].id) if cards else ModelList(data=[])


async def show_model(call: Call[None]) -> ModelCard:
    """Describe one model."""
    return _card(call.model(call.http.match_info["name"]))

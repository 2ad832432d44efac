"""What Ollama's clients ask about the server and its models."""

import hashlib
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from heddle.api.plugin import Call, Kind, Model

API_VERSION = "0.12.11"  # of Ollama. Clients compare it with the release that brought a feature
NEVER = datetime(2200, 1, 1, tzinfo=UTC)


class Details(Struct):
    """Clients index these, so those that are unknown are empty."""

    parent_model: str = ""
    format: str = ""
    family: str = "heddle"
    families: list[str] = []
    parameter_size: str = ""
    quantization_level: str = ""


class Listed(Struct, omit_defaults=True):
    name: str
    model: str
    modified_at: datetime
    digest: str
    details: Details
    context_length: int
    size: int
    expires_at: datetime | None = None


class Listing(Struct):
    models: list[Listed]


class ShowRequest(Struct, frozen=True):
    model: str | None = None
    name: str | None = None  # the older spelling


class Shown(Struct):
    modified_at: datetime
    details: Details
    model_info: dict[str, Any]
    capabilities: list[str]
    modelfile: str = ""
    parameters: str = ""
    template: str = ""


class Pulled(Struct):
    status: str = "success"


class Version(Struct):
    version: str = API_VERSION


def find(call: Call[Any], name: str | None, kind: Kind = "generator") -> Model:
    """Clients add the tag `latest` to a name that has none."""
    exact = any(model.name == name for model in call.models())
    return call.model(name if exact or not name else name.removesuffix(":latest"), kind)


async def tags(call: Call[None]) -> Listing:
    """List the served models, as Ollama does."""
    return Listing([_listed(model, None) for model in call.models()])


async def running(call: Call[None]) -> Listing:
    """List the loaded models, which is all of them."""
    return Listing([_listed(model, NEVER) for model in call.models()])


async def show(call: Call[ShowRequest]) -> Shown:
    """Describe one model, as Ollama does."""
    model, details = find(call, call.body.model or call.body.name), Details()
    facts = {"general.architecture": details.family, f"{details.family}.context_length": model.context}
    capabilities = ["completion", "tools"] + ["thinking"] * model.thinks
    capabilities = {"generator": capabilities, "embedder": ["embedding"], "reranker": []}[model.kind]
    return Shown(datetime.fromtimestamp(model.created, UTC), details, facts, capabilities)


async def pull(call: Call[ShowRequest]) -> Pulled:
    """Succeed for a model that is served. Nothing is ever downloaded."""
    find(call, call.body.model or call.body.name)
    return Pulled()


async def version(call: Call[None]) -> Version:
    """The release of Ollama whose API this is."""
    return Version()


def _listed(model: Model, expires_at: datetime | None) -> Listed:
    created, digest = datetime.fromtimestamp(model.created, UTC), hashlib.sha256(model.name.encode()).hexdigest()
    return Listed(model.name, model.name, created, digest, Details(), model.context, 0, expires_at)

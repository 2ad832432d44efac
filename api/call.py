"""What a route's handler sees: its request, and the models."""

from typing import Generic, TypeVar

from aiohttp import web

from heddle.api.errors import ApiError
from heddle.api.generation import Generation
from heddle.api.job import Job, Prompt
from heddle.api.served import ServedModel
from heddle.scheduler.messages import Stats

Body = TypeVar("Body")


class Model:
    """A served model, on behalf of one call. Whatever it generates stops when the call ends."""

    def __init__(self, served: ServedModel, call: "Call") -> None:
        self.name, self.context, self.created = served.description.name, served.description.context, served.created
        self._served, self._call = served, call

    async def generate(self, job: Job) -> Generation:
        generation = await self._served.generate(job, self._call.caller)
        self._call.generations.append(generation)
        return generation

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return (await self._served.encoder.encode(prompt, room=0)).tokens

    def stats(self) -> Stats:
        return self._served.engine.stats


class Call(Generic[Body]):
    body: Body  # decoded into the route's request type

    def __init__(self, http: web.Request, served: list[ServedModel]) -> None:
        self.http, self.caller = http, ""
        self.generations: list[Generation] = []
        self._served = served

    def models(self) -> list[Model]:
        if not self._served:
            raise ApiError("The model is still loading.", status=503)
        return [Model(served, self) for served in self._served]

    def model(self, name: str | None = None) -> Model:
        """Without a name, the served model. A hub id also answers to its spelling with `--` for `/`."""
        for model in (models := self.models()):
            if not name or name in (model.name, model.name.replace("/", "--")):
                return model
        names = ", ".join(model.name for model in models)
        message = f"The model {name!r:.200} does not exist. This server has: {names}."
        raise ApiError(message, status=404, param="model", code="model_not_found")

    def abort(self, error: ApiError) -> None:
        for generation in self.generations:
            generation.abort(error)

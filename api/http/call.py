"""What a route's handler sees: its request, and the models."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from heddle.api.engine.caller import Caller
from heddle.api.engine.generation import Generation
from heddle.api.engine.metrics import Figures
from heddle.api.engine.model import Kind, ServedModel
from heddle.api.engine.pooling import Embedded, Text
from heddle.api.engine.types import Chat, Job, Options, Prompt, flattened
from heddle.api.errors import CLIENT_LEFT, ApiError
from heddle.api.extensions.records import Outcome, Record

if TYPE_CHECKING:
    from heddle.api.http.routes import Route

Body = TypeVar("Body")
NO_ANSWER = Options(max_tokens=0)  # tells the admit hooks that a job generates nothing

log = logging.getLogger("heddle")


class Site(Struct, frozen=True):
    """What all calls share."""

    models: list[ServedModel]  # empty while loading
    routes: list["Route"]
    admit: Callable[["Call[Any]", Job], Awaitable[Job]]
    guarded: bool


class Model:
    """A served model, on behalf of one call. Whatever it generates stops when the call ends."""

    def __init__(self, served: ServedModel, call: "Call[Any]", adapter: int = -1) -> None:
        facts = served.description
        self.name = facts.name if adapter < 0 else facts.adapters[adapter]
        self.kind, self.context, self.created = facts.kind, facts.context, served.created
        self.base = facts.name  # an adapter's model, or else its own name
        self.thinks = served.encoder.manners.thinks
        self._served, self._call, self._adapter = served, call, adapter

    async def generate(self, job: Job) -> Generation:
        call = self._call
        generation = await self._served.generate(await self._admit(job), call.terms, self._adapter, call._arrived)
        call._generations.append(generation)
        return generation

    async def embed(self, texts: Sequence[Text], truncate: bool = False, dimensions: int | None = None) -> Embedded:
        """Without `truncate`, a text beyond the context is refused. So are `dimensions` other than the model's."""
        self._served.check_kind("embedder")
        encoding = self._served.description.worker_config.model.pooler
        if encoding and dimensions not in (None, encoding.width):
            raise ApiError(
                f"Invalid dimensions: this model's vectors have {encoding.width}, got {dimensions}.", param="dimensions"
            )
        return await self._encode(await self._admit_texts(texts), None, truncate)

    async def rerank(self, query: str, documents: list[str], truncate: bool = False) -> Embedded:
        self._served.check_kind("reranker")
        admitted, *texts = await self._admit_texts([query, *documents])
        return await self._encode(texts, str(admitted), truncate)

    async def pool(self, prompt: Prompt) -> list[float]:
        """The prompt as one vector. From a generator it is the mean of its tokens' rows in the input embedding."""
        if self.kind != "generator" and not isinstance(prompt, Chat):
            return (await self.embed([prompt])).vectors[0].tolist()
        self._served.check_kind("generator")
        prompt = (await self._admit(Job([prompt], defaults=NO_ANSWER))).prompts[0]
        tokens = (await self._served.encoder.encode(prompt, self._call.caller, room=0)).tokens
        self._call._pooled_tokens += len(tokens)
        return await self._served.pool(tokens)

    async def tokenize(self, prompt: Prompt, bare: bool = False) -> list[int]:
        """With `bare`, a text gets no BOS."""
        return await self._served.encoder.tokenize(flattened(prompt), self._call.caller, bare)

    async def detokenize(self, tokens: list[int]) -> str:
        return await self._served.encoder.detokenize(tokens, self._call.caller)

    def stats(self) -> Figures:
        return self._served.figures()

    async def _admit_texts(self, texts: Sequence[Text]) -> list[Text]:
        job = await self._admit(Job([*texts], defaults=NO_ANSWER))
        return [prompt for prompt in job.prompts if not isinstance(prompt, Chat)]

    async def _encode(self, texts: list[Text], query: str | None, truncate: bool) -> Embedded:
        self._call._encodings.append(done := asyncio.get_running_loop().create_future())
        try:
            embedded = await self._served.encode(texts, query, truncate, self._call.terms, done)
        finally:
            done.cancel()
        self._call._pooled_tokens += embedded.tokens
        return embedded

    async def _admit(self, job: Job) -> Job:
        self._call._model_name = self.name
        job = replace(job, prompts=[*map(flattened, job.prompts)])
        job = await self._call._site.admit(self._call, job)
        self._call._prompts += job.prompts
        return job


class Call(Generic[Body]):
    body: Body  # decoded into the route's request type

    def __init__(self, http: web.Request, site: Site) -> None:
        self.http, self.id, self.terms = http, secrets.token_hex(12), Caller("")
        self.reply_headers: dict[str, str] = {}
        self.routes, self.guarded = site.routes, site.guarded
        self._site, self._time, self._arrived = site, time.time(), time.monotonic()
        self._model_name: str | None = None
        self._prompts: list[Prompt] = []
        self._generations: list[Generation] = []
        self._encodings: list[asyncio.Future[None]] = []
        self._pooled_tokens = 0
        self._last_words: list[Callable[[Record], None]] = []

    @property
    def caller(self) -> str:
        return self.terms.name

    def at_end(self, function: Callable[[Record], None]) -> None:
        """It gets the record before the client can send another request. It runs on the loop, and must not block."""
        self._last_words.append(function)

    def models(self) -> list[Model]:
        if not self._site.models:
            raise ApiError("The model is still loading.", status=503)
        return [
            Model(served, self, adapter)
            for served in self._site.models
            for adapter in range(-1, len(served.description.adapters))
        ]

    def model(self, name: str | None = None, kind: Kind = "generator") -> Model:
        """Without a name, the first of the `kind`. A hub id also answers to its spelling with `--` for `/`."""
        for model in sorted(models := self.models(), key=lambda model: model.kind != kind):
            if not name or name in (model.name, model.name.replace("/", "--")):
                return model
        names = ", ".join(model.name for model in models)
        message = f"The model {name!r:.200} does not exist. This server has: {names}."
        raise ApiError(message, status=404, param="model", code="model_not_found")

    def abort(self, error: ApiError) -> None:
        for generation in self._generations:
            generation.abort(error)
        for done in self._encodings:
            if not done.done():
                done.set_exception(error)

    def end(self, dialect: str, route: "Route", status: int, error_code: str | None) -> Record:
        self.abort(ApiError("The request has ended.", status=CLIENT_LEFT))
        record = self._record(dialect, route, status, error_code)
        for function in self._last_words:
            try:
                function(record)
            except Exception:
                log.exception("A plugin failed at the end of a request")
        return record

    def _record(self, dialect: str, route: "Route", status: int, error_code: str | None) -> Record:
        usages = [generation.usage for generation in self._generations]
        waits = [wait for generation in self._generations if (wait := generation.queue_seconds) is not None]
        firsts = [first for generation in self._generations if (first := generation.first_token_at)]
        outcome: Outcome = "ok" if status < 400 else "refused" if status < 500 else "failed"
        return Record(
            id=self.id,
            time=self._time,
            caller=self.caller,
            dialect=dialect,
            route=f"{route.method} {route.template}",
            model=self._model_name,
            outcome="cancelled" if status == CLIENT_LEFT else outcome,
            status=status,
            error_code=error_code,
            body_bytes=self.http.content.total_bytes,
            prompt_tokens=sum(usage.prompt_tokens for usage in usages) + self._pooled_tokens,
            cached_tokens=sum(usage.cached_tokens for usage in usages),
            completion_tokens=sum(usage.completion_tokens for usage in usages),
            queue_seconds=min(waits, default=None),
            first_token_seconds=min(firsts) - self._arrived if firsts else None,
            seconds=time.monotonic() - self._arrived,
            body=getattr(self, "body", None),
            prompts=self._prompts,
            answers=[text for generation in self._generations for text in generation.texts],
        )

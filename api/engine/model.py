"""The one generate path: a job gets its defaults, is checked, and goes to the engine as tasks."""

import asyncio
import hashlib
import itertools
import secrets
import time
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from heddle.api.engine.caller import Caller
from heddle.api.engine.generation import Generation
from heddle.api.engine.metrics import Figures, Meter, Stopwatch
from heddle.api.engine.pooling import MAX_TEXTS, Embedded, Embedding, Text
from heddle.api.engine.types import Chat, Job, Options, Prompt, merged
from heddle.api.errors import ApiError, invalid
from heddle.api.inputs.request_templates import RequestTemplates
from heddle.api.inputs.templates import Template
from heddle.api.inputs.tokenize import PromptEncoder, check_tokens
from heddle.api.outputs.parser import Layout
from heddle.api.outputs.processor import Choice
from heddle.api.structured.compiler import GrammarDesk
from heddle.core.config import WorkerConfig
from heddle.core.plan import MAX_TOP_LOGPROBS, PAGE_SIZE, Grammar, SamplingParams
from heddle.scheduler.messages import Task
from heddle.scheduler.supervision.supervisor import Supervisor

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer

MAX_CHOICES, MAX_TOKENS = 1024, 2**22  # in one job
MAX_GRAMMARS = 2**24  # characters in one job, since each choice carries its own
MAX_LIVE_CHOICES = 4096  # running and waiting. As many places again are kept for callers that hold few

Kind = Literal["generator", "embedder", "reranker"]
_ADVICE: dict[Kind, str] = {
    "generator": "generates no text: serve a chat model, such as HuggingFaceTB/SmolLM2-360M-Instruct",
    "embedder": "makes no embeddings: serve an embedder, such as sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "is no reranker: serve a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2",
}


class Description(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    context: int
    cache_tokens: int = 0
    worker_config: WorkerConfig
    end_tokens: frozenset[int]
    flags: Options  # the server's defaults
    suggested: Options  # the model's own
    template: Template | None  # None for the model's own
    allow_request_templates: bool
    adapters: list[str]  # their names

    @property
    def kind(self) -> Kind:
        encoding = self.worker_config.model.pooler
        return "generator" if not encoding else "reranker" if encoding.pooling == "score" else "embedder"

    @property
    def vocab_size(self) -> int:
        return self.worker_config.model.vocab_size


class ServedModel:
    def __init__(self, description: Description, tokenizer: "Tokenizer", engine: Supervisor) -> None:
        self.description, self.engine, self.created = description, engine, int(time.time())
        sandbox = RequestTemplates(description.worker_config.folder) if description.allow_request_templates else None
        self.encoder = PromptEncoder(
            tokenizer, description.vocab_size, description.context, description.template, sandbox
        )
        self.draining = False
        self._tokenizer, self._ids = tokenizer, itertools.count()
        self._grammars, self._meter = GrammarDesk(), Meter()
        if how := description.worker_config.model.pooler:
            self._embedding = Embedding(
                how, description.context, description.vocab_size, tokenizer, self.encoder.thread, engine
            )

    async def generate(self, job: Job, caller: Caller, adapter: int, arrived: float) -> Generation:
        """Every mistake in the job is raised here, before any of it runs."""
        self.check_kind("generator")
        options = self._with_end_of_turn(job, self._options(job))
        kept = options.n or 1
        tried = options.best_of or kept
        if tried < kept or (tried > kept and job.streamed):
            message = f"Invalid best_of: {tried} has to be at least n, {kept}, and equal to it in a stream."
            raise ApiError(message, param="best_of")
        _check_size("prompt", "choices", len(job.prompts) * tried, MAX_CHOICES)
        self._check_room(caller, len(job.prompts) * tried)  # before the work of tokenizing, and again after it
        sampling = self._sampling(options, 0 if job.logprobs is None and tried > kept else job.logprobs)
        scope = hashlib.sha256(msgspec.json.encode([caller.name, options.cache_salt or ""])).digest()
        room, skip = int(options.max_tokens != 0), options.skip_special_tokens is not False
        work: list[tuple[Task, Choice]] = []
        prompt_tokens = scored_tokens = grammar_size = 0
        for prompt in job.prompts:
            encoded = await self.encoder.encode(prompt, caller.name, room=room, echo=job.echo, skip_special=skip)
            tokens, length = array("i", encoded.tokens).tobytes(), len(encoded.tokens)
            new = self.description.context - length
            if options.max_tokens is not None and 0 <= options.max_tokens < new:
                new = options.max_tokens
            prompt_tokens += tried * length
            scored_tokens += tried * (new + length * job.echo)
            _check_size("prompt", "prompt tokens over all choices", prompt_tokens, MAX_TOKENS)
            if job.logprobs is not None and scored_tokens:
                _check_size("logprobs", "logprobs, given max_tokens", scored_tokens * (1 + job.logprobs), MAX_TOKENS)
            layout, grammar = self._layout(job, prompt, encoded.tokens), None
            if layout.constrained:
                grammar = await self._grammar(layout, options, sampling)
                grammar_size += tried * len(grammar.lark)
                _check_size("n", "characters of grammar over all choices", grammar_size, MAX_GRAMMARS)
            for number in range(tried):
                first = work[-number][1] if number else None
                choice = Choice(len(work), encoded, job, options, self._tokenizer, first, layout)
                task = Task(
                    id=next(self._ids),
                    tokens=tokens,
                    prompt_length=length,
                    max_tokens=new,
                    logprobs_from=1 if choice.scores_prompt else length,
                    sampling=msgspec.structs.replace(sampling, choice=number, grammar=grammar),
                    scope=scope,
                    adapter=adapter,
                    caller=caller.name,
                    weight=caller.weight,
                    streamed=job.streamed,
                )
                work.append((task, choice))
        self._check_room(caller, len(work))
        return Generation(self.engine, work, tried, kept, Stopwatch(self._meter, arrived))

    async def encode(
        self, texts: Sequence[Text], query: str | None, truncate: bool, caller: Caller, done: asyncio.Future[None]
    ) -> Embedded:
        began = time.monotonic()
        self._check_room(caller, min(len(texts), MAX_TEXTS))
        tokenized = await self._embedding.tokenize(texts, query, truncate, caller.name)
        self._check_room(caller, len(tokenized))
        embedded = await self._embedding.run(tokenized, done, caller.name)
        self._meter.count_texts([len(tokens) for tokens, _ in tokenized], time.monotonic() - began)
        return embedded

    def figures(self) -> Figures:
        engine = self.engine
        return Figures(
            running=engine.stats.running,
            waiting=engine.stats.waiting,
            paused=engine.paused_tasks,
            pages_in_use=engine.stats.pages_in_use,
            pages=self.description.cache_tokens // PAGE_SIZE,
            page_tokens=PAGE_SIZE,
            preemptions=engine.preemptions,
            restarts=engine.restarts,
            totals=self._meter,
        )

    def check_kind(self, kind: Kind) -> None:
        if self.description.kind != kind:
            raise ApiError(f"{self.description.name} {_ADVICE[kind]}, alone or with --extra-model.", param="model")

    async def pool(self, tokens: list[int]) -> list[float]:
        from heddle.core.input_embedding import (
            mean_embedding,  # imports torch, which the command line should not wait for
        )

        self._check_open()
        if (worker_config := self.description.worker_config).random_weights or worker_config.backend == "transformers":
            self.check_kind("embedder")  # there is no table under a name that we know
        return await asyncio.to_thread(mean_embedding, worker_config, tokens)

    def check_health(self) -> None:
        self._check_open()
        if not self.engine.healthy:
            raise ApiError("The model's engine is restarting or not responding.", status=503)

    def _check_open(self) -> None:
        """A job may wait for a restart, but not for these."""
        if self.draining:
            raise ApiError("The server is shutting down.", status=503)
        if self.engine.stranded:
            raise ApiError("One of the hosts that hold the model cannot be reached.", status=503)

    def _options(self, job: Job) -> Options:
        model = self.description
        try:
            options = merged(job.options, model.flags, job.defaults, model.suggested)
        except msgspec.ValidationError as error:
            raise invalid(error) from None
        check_tokens(options.logit_bias or (), model.vocab_size, "logit_bias")
        check_tokens(options.stop_token_ids or (), model.vocab_size, "stop_token_ids")
        if not 0 <= (job.logprobs or 0) <= MAX_TOP_LOGPROBS:
            raise ApiError(f"Invalid logprobs: it takes 0 to {MAX_TOP_LOGPROBS}, got {job.logprobs}.", param="logprobs")
        if options.max_tokens is not None and 0 <= options.max_tokens < (options.min_tokens or 0):
            if job.options.max_tokens is None:  # only a default stands in the way
                return msgspec.structs.replace(options, max_tokens=options.min_tokens)
            message = f"Invalid min_tokens: {options.min_tokens} is more than max_tokens, {options.max_tokens}."
            raise ApiError(message, param="min_tokens")
        return options

    def _with_end_of_turn(self, job: Job, options: Options) -> Options:
        """A named template's marker ends a chat's answer: as a token where the model has one, or else as text."""
        marker = self.description.template and self.description.template.end_of_turn
        if not marker or options.ignore_eos or not any(isinstance(prompt, Chat) for prompt in job.prompts):
            return options
        if (token := self._tokenizer.control_token(marker)) is not None and token < self.description.vocab_size:
            return msgspec.structs.replace(options, stop_token_ids=[*(options.stop_token_ids or ()), token])
        return msgspec.structs.replace(options, stop=[*options.stop_strings, marker])

    def _layout(self, job: Job, prompt: Prompt, tokens: list[int]) -> Layout:
        manners = self.encoder.manners
        layout = Layout(shape=job.shape)
        if isinstance(prompt, Chat):
            thought = manners.thought_after(prompt, self._tokenizer.spell(tokens[-16:]))
            if thought == "possible" and prompt.wants_thinking is False and (job.shape or prompt.tools):
                thought = "none"  # the grammar sees to it, even if the template has no switch
            layout = Layout(
                thought=thought,
                shape=job.shape,
                form=manners.format_for(prompt) if prompt.tools else None,
                tools=prompt.callable_tools,
                required=prompt.tool_choice == "required",
                parallel=prompt.parallel_calls,
            )
        return layout if layout == Layout() else msgspec.structs.replace(layout, spelled=manners.spelled)

    async def _grammar(self, layout: Layout, options: Options, sampling: SamplingParams) -> Grammar:
        for name in ("ignore_eos", "min_tokens"):
            if getattr(options, name):
                raise ApiError(f"Invalid {name}: with tools or a format, the grammar ends the answer.", param=name)
        if not sampling.stop_tokens or not self._tokenizer.reads_text:
            raise ApiError("Tools and formats need a model that has a tokenizer and an end token.")
        return await self._grammars.grammar(layout)

    def _sampling(self, options: Options, logprobs: int | None) -> SamplingParams:
        model = self.description
        fields: dict[str, Any] = {name: getattr(options, name, None) for name in SamplingParams.__struct_fields__} | {
            "seed": secrets.randbits(64) if options.seed is None else options.seed % 2**64,
            "top_k": min(max(options.top_k or 0, 0), model.vocab_size),
            "min_tokens": min(options.min_tokens or 0, model.context),
            "stop_tokens": frozenset(options.stop_token_ids or ()).union(
                () if options.ignore_eos else model.end_tokens
            ),
            "logprobs": logprobs,
        }
        return SamplingParams(**{name: value for name, value in fields.items() if value is not None})

    def _check_room(self, caller: Caller, choices: int) -> None:
        """In a full queue a caller may hold half of the places that are left, so the heaviest are refused first."""
        self._check_open()
        live, own = self.engine.live_tasks, self.engine.live_tasks_of(caller.name)
        if live + choices > MAX_LIVE_CHOICES and own + choices > (2 * MAX_LIVE_CHOICES - live) // 2:
            message = f"The server is overloaded: its queue is full, with {own} choices of yours. Try again shortly."
            raise ApiError(message, status=429, code="overloaded", headers={"Retry-After": "1"})


def _check_size(field: str, what: str, size: int, most: int) -> None:
    if not 0 < size <= most:
        raise ApiError(f"Invalid {field}: a request may have 1 to {most:,} {what}, and this has {size:,}.", param=field)

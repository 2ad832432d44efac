"""The dialect of learn-langchain's Vicuna server."""

import functools
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, structs

from heddle.api.plugin import ApiError, Call, Options, Record, Route, StartError, Temperature, TokenLimit, hookimpl
from heddle.plugins.legacy.learn_langchain.sessions import MAX_NAME, SessionLog, file_name
from heddle.plugins.legacy.models import find_generator
from heddle.plugins.openai.sampling import Sampling

DEFAULTS = Options(top_p=1, top_k=0)  # the original server samples by temperature alone, whatever the model suggests


class Settings(Struct, frozen=True):
    prompt_log_dir: Annotated[Path | None, Meta(description="Where /prompt keeps each logging_session.")] = None


class PromptRequest(Sampling, frozen=True, kw_only=True):
    prompt: str
    temperature: Temperature
    max_new_tokens: TokenLimit
    model: str | None = None
    logging_session: str | int | None = None


class PromptReply(Struct):
    response: str


class EmbeddingRequest(Struct, frozen=True):
    prompt: str
    model: str | None = None


class EmbeddingReply(Struct):
    response: list[float]


class Detail(Struct):
    loc: list[str]
    msg: str
    type: str = "value_error"


class DetailError(Struct):
    """FastAPI's shape: a list for a body that does not fit, and otherwise a sentence."""

    detail: str | list[Detail]


class LearnLangchain:
    _sessions: SessionLog | None = None

    @hookimpl
    def settings(self) -> type[Settings]:
        return Settings

    @hookimpl
    def lifespan(self, settings: Settings) -> None:
        if folder := settings.prompt_log_dir:
            try:
                self._sessions = SessionLog(folder)
            except OSError as error:
                raise StartError(f"--prompt-log-dir {folder} cannot be made: {error.strerror}.") from None

    @hookimpl
    def routes(self) -> list[Route]:
        route = functools.partial(Route, "POST", errors=error_body, invalid_status=422)
        return [
            route("/prompt", self.prompt, PromptRequest, PromptReply),
            route("/embedding", self.embedding, EmbeddingRequest, EmbeddingReply),
        ]

    @hookimpl
    def finished(self, record: Record) -> None:
        request = record.body
        if not self._sessions or record.outcome != "ok" or not isinstance(request, PromptRequest):
            return
        if session := _session(request):
            self._sessions.write(record.caller, session, request.prompt, record.answers[0])

    async def prompt(self, call: Call[PromptRequest]) -> PromptReply:
        """Continue a prompt, and answer with the new text alone."""
        request = call.body
        session = _session(request)
        if session and not self._sessions:
            raise ApiError("logging_session works only if the server has --prompt-log-dir.", param="logging_session")
        if len(file_name(session[: MAX_NAME + 1]).encode()) > MAX_NAME:
            message = f"Invalid logging_session: it is longer than {MAX_NAME} bytes."
            raise ApiError(message, status=422, param="logging_session")
        sampling = structs.replace(request, max_tokens=request.max_new_tokens).with_one_choice()
        generation = await find_generator(call, request.model).generate(sampling.job_for([request.prompt], DEFAULTS))
        choices = await generation.fold()
        return PromptReply(choices[0].text)

    async def embedding(self, call: Call[EmbeddingRequest]) -> EmbeddingReply:
        """The mean of the prompt's input embeddings, not normalised."""
        model = call.model(call.body.model)
        return EmbeddingReply(await model.pool(call.body.prompt))


def error_body(error: ApiError) -> DetailError:
    if error.status != 422:
        return DetailError(error.message)
    return DetailError([Detail(["body", error.param] if error.param else ["body"], error.message)])


def _session(request: PromptRequest) -> str:
    return "" if request.logging_session is None else str(request.logging_session)

"""A dialect: POST /ask."""

from msgspec import Struct

from heddle.api.plugin import EVENTS, Call, Chat, Job, Message, Options, Route, Stream, hookimpl


class Question(Options, frozen=True, kw_only=True):  # Options brings temperature, seed, stop and the rest
    question: str
    stream: bool = False


class Answer(Struct):
    answer: str


@hookimpl
def routes() -> list[Route]:
    return [Route("POST", "/ask", ask, request=Question, reply=Answer, streams=EVENTS)]


async def ask(call: Call[Question]) -> Answer | Stream:
    """Answer one question."""
    chat = Chat([Message("user", call.body.question)])
    generation = await call.model().generate(Job([chat], call.body, defaults=Options(max_tokens=100)))
    if call.body.stream:
        return Stream(Answer(delta.text) async for delta in generation if delta.index == 0)
    return Answer((await generation.fold())[0].text)

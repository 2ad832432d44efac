"""Has each answer format's grammar written and test-compiled in a sandbox, whose helper process is this module.

llguidance bounds most of its work, but not all: a long chain of rules overflows its stack.
"""

import functools

import msgspec
from msgspec import Struct

from heddle.api.engine.types import Shape
from heddle.api.errors import ApiError
from heddle.api.inputs.fair_thread import FairThread
from heddle.api.outputs.answer_format import AnswerFormat
from heddle.api.structured import sandbox
from heddle.api.structured.grammar import write_grammar
from heddle.core.plan import Grammar

MAX_FORMAT_BYTES = 2**20  # of JSON, with all tools and schemas
CACHED_GRAMMARS = 64


class Refusal(Struct, frozen=True):
    message: str
    param: str | None


class GrammarCompiler:
    def __init__(self) -> None:
        self._thread = FairThread("grammars")  # not the tokenizer's, so that a slow grammar delays no plain request
        self._sandbox = sandbox.Sandbox(__name__)
        self._ask = functools.lru_cache(CACHED_GRAMMARS)(self._sandbox.ask)

    async def compile(self, answer_format: AnswerFormat, caller: str) -> Grammar:
        lark = await self._thread.run(caller, lambda: self._lark(answer_format))
        return Grammar(lark, answer_format.marker_tokens)

    def close(self) -> None:
        self._thread.close()
        self._sandbox.close()

    def _lark(self, answer_format: AnswerFormat) -> str:
        field = answer_format.field
        request = msgspec.json.encode(answer_format)
        if len(request) > MAX_FORMAT_BYTES:
            problem = f"tools and formats take {len(request):,} bytes, and the most is {MAX_FORMAT_BYTES:,}"
            raise ApiError(f"Invalid {field}: {problem}.", param=field)
        reply = self._ask(request)
        if not reply:
            raise ApiError(f"Invalid {field}: {sandbox.OVERRUN}.", param=field)
        result = msgspec.json.decode(reply, type=str | Refusal)
        if isinstance(result, Refusal):
            raise ApiError(result.message, param=result.param)
        return result


def _reply_to(request: bytes) -> bytes:
    try:
        return msgspec.json.encode(write_grammar(msgspec.json.decode(request, type=AnswerFormat)))
    except ApiError as error:
        return msgspec.json.encode(Refusal(error.message, error.param))


if __name__ == "__main__":
    _reply_to(msgspec.json.encode(AnswerFormat(shape=Shape("json", {}))))  # so that no child pays for the imports
    sandbox.serve(_reply_to)

"""Has each layout's grammar written and tried in a sandbox, once. Its helper is this module.

llguidance bounds most of its work, but not all: a long chain of rules overflows its stack.
"""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor

import msgspec
from msgspec import Struct

from heddle.api.engine.types import Shape
from heddle.api.errors import ApiError
from heddle.api.outputs.parser import Layout
from heddle.api.structured import sandbox
from heddle.api.structured.grammar import write_grammar
from heddle.core.plan import Grammar

MAX_LAYOUT = 2**20  # bytes of JSON, with all tools and schemas
REMEMBERED = 64


class Refusal(Struct, frozen=True):
    message: str
    param: str | None


class GrammarDesk:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "grammars")  # so that a slow one delays no plain request
        self._ask = functools.lru_cache(REMEMBERED)(sandbox.Sandbox(__name__).ask)

    async def grammar(self, layout: Layout) -> Grammar:
        return Grammar(
            await asyncio.get_running_loop().run_in_executor(self._thread, self._lark, layout), layout.spelled
        )

    def _lark(self, layout: Layout) -> str:
        if len(request := msgspec.json.encode(layout)) > MAX_LAYOUT:
            problem = f"tools and formats take {len(request):,} bytes, and the most is {MAX_LAYOUT:,}"
        elif not (answer := self._ask(request)):
            problem = sandbox.OVERRUN
        elif isinstance(result := msgspec.json.decode(answer, type=str | Refusal), Refusal):
            raise ApiError(result.message, param=result.param)
        else:
            return result
        raise ApiError(f"Invalid {layout.field}: {problem}.", param=layout.field)


def _work(line: bytes) -> bytes:
    try:
        return msgspec.json.encode(write_grammar(msgspec.json.decode(line, type=Layout)))
    except ApiError as error:
        return msgspec.json.encode(Refusal(error.message, error.param))


if __name__ == "__main__":
    _work(msgspec.json.encode(Layout(shape=Shape("json", {}))))  # so that no child pays for llguidance's start
    sandbox.serve(_work)

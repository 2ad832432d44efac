"""Has each answer format's grammar written and test-compiled in a sandbox, whose helper process is this module.

llguidance bounds most of its work, but not all: a long chain of rules overflows its stack.
"""

import asyncio

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from heddle.api.engine.types import Shape, Tool
from heddle.api.errors import ApiError
from heddle.api.formats.arguments import ArgumentTypes
from heddle.api.outputs.answer_format import AnswerFormat
from heddle.api.structured import sandbox
from heddle.api.structured.grammar import argument_types, write_grammar
from heddle.api.structured.outline import outlines
from heddle.scheduler.compile_pool import CompilePool

CPU_SECONDS = 4
MAX_FORMAT_BYTES = 2**20  # of JSON, with all tools and schemas
MAX_FAILED_TRIALS = 8  # in the search for the tools that are to blame, since each may take CPU_SECONDS


class Written(Struct, frozen=True, tag=True):
    lark: str
    argument_types: dict[str, ArgumentTypes]  # of the tools as the grammar has them, which may be looser


class Refusal(Struct, frozen=True, tag=True):
    message: str
    param: str | None


class GrammarCompiler:
    def __init__(self) -> None:
        self._pool = CompilePool(self._compile)
        self._sandbox = sandbox.Sandbox(__name__)

    async def compile(self, answer_format: AnswerFormat, caller: str) -> Written:
        field = answer_format.field
        # What does not change the grammar would only make it miss the cache.
        has_budget = answer_format.in_channels and answer_format.thinking_tokens is not None
        tools = [replace(tool, description="") for tool in answer_format.tools]
        answer_format = replace(answer_format, tools=tools, thinking_tokens=0 if has_budget else None)
        try:
            result = await self._result(answer_format, caller)
        except RecursionError:
            raise ApiError(f"Invalid {field}: it is nested too deeply.", param=field) from None
        if isinstance(result, Refusal):
            raise ApiError(result.message, param=result.param)
        return result

    def close(self) -> None:
        self._pool.close()
        self._sandbox.close()

    async def _result(self, answer_format: AnswerFormat, caller: str) -> Written | Refusal:
        request = msgspec.json.encode(answer_format)
        if len(request) > MAX_FORMAT_BYTES:  # what no loosening could save is neither decoded again nor cached
            loosest = msgspec.json.encode(_loosest(answer_format))
            if refusal := _too_large(loosest, answer_format.field):
                return refusal
        return await asyncio.wrap_future(self._pool.submit(caller, request))

    def _compile(self, request: bytes) -> Written | Refusal:
        answer_format = msgspec.json.decode(request, type=AnswerFormat)
        result = self._try(answer_format)
        if isinstance(result, Written) or all(tool.strict for tool in answer_format.tools):
            return result
        if isinstance(refusal := self._try(_loosest(answer_format)), Refusal):
            return refusal  # the format or a strict tool is to blame
        return self._try_loosened(answer_format)

    def _try_loosened(self, answer_format: AnswerFormat) -> Written | Refusal:
        """Loosens each tool that fails by itself. If they still fail together, the largest give way first."""
        forms = [[tool] if tool.strict else [tool, *outlines(tool)] for tool in answer_format.tools]
        failures = 0
        for ladder in forms:
            while len(ladder) > 1 and failures < MAX_FAILED_TRIALS:
                if isinstance(self._try(replace(answer_format, shape=None, tools=ladder[:1])), Written):
                    break
                failures += 1
                del ladder[0]
        count = 1
        while isinstance(result := self._try(replace(answer_format, tools=[each[0] for each in forms])), Refusal):
            if not (ladders := [ladder for ladder in forms if len(ladder) > 1]):
                break
            ladders.sort(key=lambda ladder: len(msgspec.json.encode(ladder[0])), reverse=True)
            for ladder in ladders[:count]:
                del ladder[0]
            count *= 4
        return result

    def _try(self, answer_format: AnswerFormat) -> Written | Refusal:
        field = answer_format.field
        request = msgspec.json.encode(answer_format)
        if refusal := _too_large(request, field):
            return refusal
        if not (reply := self._sandbox.ask(request)):
            return Refusal(f"Invalid {field}: {sandbox.overrun(CPU_SECONDS)}.", field)
        return msgspec.json.decode(reply, type=Written | Refusal)


def _loosest(answer_format: AnswerFormat) -> AnswerFormat:
    return replace(answer_format, tools=[tool if tool.strict else Tool(tool.name) for tool in answer_format.tools])


def _too_large(request: bytes, field: str) -> Refusal | None:
    if len(request) <= MAX_FORMAT_BYTES:
        return None
    problem = f"tools and formats take {len(request):,} bytes, and the most is {MAX_FORMAT_BYTES:,}"
    return Refusal(f"Invalid {field}: {problem}.", field)


def _reply_to(request: bytes) -> bytes:
    answer_format = msgspec.json.decode(request, type=AnswerFormat)
    try:
        return msgspec.json.encode(Written(write_grammar(answer_format), argument_types(answer_format)))
    except ApiError as error:
        return msgspec.json.encode(Refusal(error.message, error.param))


if __name__ == "__main__":
    _reply_to(msgspec.json.encode(AnswerFormat(shape=Shape("json", {}))))  # so that no child pays for the imports
    sandbox.serve(_reply_to, CPU_SECONDS)

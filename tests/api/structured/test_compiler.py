"""Callers do not wait for each other's grammars, and a tool that overruns the sandbox harms no other."""

import asyncio
import threading

from grammar_walks import accepts

from heddle.api.engine.types import Tool
from heddle.api.inputs.tools import ToolFormat
from heddle.api.outputs.answer_format import AnswerFormat
from heddle.api.structured.compiler import GrammarCompiler
from heddle.core.sampling.grammar import byte_token_table
from heddle.scheduler.compile_pool import CACHED_GRAMMARS, CompilePool


def test_a_callers_slow_grammars_hold_up_only_its_own_new_ones():
    release = threading.Event()
    pool = CompilePool(lambda source: source == "quick" or release.wait())
    assert pool.submit("ann", "quick").result(60)
    slow = [pool.submit("ann", number) for number in range(12)]
    assert pool.submit("bob", "quick").result(60)
    assert pool.submit("ann", "quick").done()
    assert not any(future.done() for future in slow)
    release.set()
    assert all(future.result(60) for future in slow)
    pool.close()


def test_callers_share_no_grammar_and_push_out_only_their_own():
    compiled = []
    pool = CompilePool(lambda source: compiled.append(source) or True)
    for caller, source in [("bob", "same"), ("ann", "same"), *(("ann", n) for n in range(2 * CACHED_GRAMMARS))]:
        pool.submit(caller, source).result(60)
    pool.submit("bob", "same").result(60)
    assert compiled.count("same") == 2
    pool.close()


def test_only_the_tool_that_overruns_is_loosened():
    def tool(name, schema):
        return Tool(name, parameters={"properties": {"a": schema, "b": {"type": "integer"}}})

    tools = [
        tool("plain", {"type": "string", "pattern": "^x$"}),
        tool("huge", {"type": "string", "enum": [f"v{number}" for number in range(200_000)]}),
    ]
    answer_format = AnswerFormat(tool_format=ToolFormat(start="<", head="NAME:"), tools=tools, call_required=True)
    compiler = GrammarCompiler()
    try:
        grammar = asyncio.run(compiler.compile(answer_format, "ann"))
    finally:
        compiler.close()
    matcher = byte_token_table().compile(grammar.lark).matcher
    assert accepts(matcher, '<plain:{"a": "x"}')
    assert not accepts(matcher, '<plain:{"a": "y"}')
    assert accepts(matcher, '<huge:{"b": 1, "a": "v7"}')
    assert not accepts(matcher, '<huge:{"a": 7}')

"""Writes the one grammar that an answer is held to: reasoning, then text of the wanted shape or tool calls."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from heddle.api.engine.types import Shape
from heddle.api.errors import ApiError
from heddle.api.inputs.template_probe import END_THINK, THINK
from heddle.api.outputs.answer_format import AnswerFormat
from heddle.api.structured.json_schema import answer_rule, arguments_rule
from heddle.core.errors import one_line
from heddle.core.sampling.grammar import GrammarError, byte_token_table

_JSON_LEXEME = re.compile(r'"[^"]*"|.', re.DOTALL)


def write_grammar(answer_format: AnswerFormat) -> str:
    """Raises ApiError unless it compiles. A hostile format can hang or crash it, so it runs in a sandbox."""
    rules = ["ANY: /(?s:.*)/", f"NO_THOUGHT: ANY & ~({_quoted(THINK)} ANY)"]
    if answer_format.shape:
        with _errors_in(answer_format.shape.field):
            rules.append(f"shaped: {_shape_rule(answer_format.shape)}")
    for number, tool in enumerate(answer_format.tools):
        with _errors_in("tools", f" ({tool.name})"):
            rules.append(f"arguments_{number}: {arguments_rule(tool)}")
    body = _body(answer_format, rules, "body", "ANY")
    # The parser drops the newlines after the reasoning. Free text covers them itself.
    gap = r"/\n{1,2}/? " if answer_format.shape or answer_format.call_required else ""
    if answer_format.reasoning == "none":
        rules.append(f"start: {body}")
    elif answer_format.reasoning == "begun":
        rules += [f"start: thought {gap}{body}", f"thought[lazy]: ANY {_quoted(END_THINK)}"]
    else:
        rules.append(f"start: thought {gap}{body} | {_body(answer_format, rules, 'direct', 'NO_THOUGHT')}")
        rules.append(f"thought[lazy]: {_quoted(THINK)} ANY {_quoted(END_THINK)}")
    lark = "\n".join([*rules, *_call_rules(answer_format)])
    try:
        _check(lark)
    except GrammarError:
        _check_each_tool(answer_format)
        with _errors_in(answer_format.field):
            raise
    return lark


def _body(answer_format: AnswerFormat, rules: list[str], name: str, text: str) -> str:
    """Adds the rule `name`, for what follows any reasoning. Its free text has to match the terminal `text`."""
    tool_format = answer_format.tool_format
    alternatives = []
    if answer_format.call_required or answer_format.shape:
        if answer_format.tools:
            alternatives.append("calls")
        if not answer_format.call_required:
            alternatives.append("shaped")
    elif tool_format and tool_format.start:
        start = _quoted(tool_format.start)
        rules.append(f"{name.upper()}: {text} & ~(ANY {start} ANY)")
        alternatives.append(f"{name.upper()}?")
        if answer_format.tools:
            rules.append(f"{name}_lead[lazy]: {text} & (ANY {start})")
            alternatives.append(f"{name}_lead rest")
    elif answer_format.tools:
        heads = [_quoted(head) for head in answer_format.first_heads]
        rules.append(rf"{name.upper()}: {text} & ~(/\n*/ ({' | '.join(heads)}) ANY)")
        rules += [rf"{name}_{number}[lazy]: /\n*/ {head}" for number, head in enumerate(heads)]
        alternatives += [
            f"{name.upper()}?",
            *(f"{name}_{number} arguments_{number} more" for number in range(len(heads))),
        ]
    else:
        alternatives.append(f"{text}?")
    rules.append(f"{name}: {' | '.join(alternatives)}")
    return name


def _call_rules(answer_format: AnswerFormat) -> list[str]:
    tool_format = answer_format.tool_format
    if not tool_format or not answer_format.tools:
        return []
    heads = [tool_format.head_of(tool.name) for tool in answer_format.tools]
    # The lexer never steps back. Where a call may begin like the JSON beside it, both need the same lexemes.
    spell = _lexemes if answer_format.shape and not tool_format.start else _quoted
    calls = " | ".join(f"{spell(head)} arguments_{number}" for number, head in enumerate(heads))
    further = ""
    if answer_format.parallel_calls and tool_format.between:
        further = f"({_quoted(tool_format.between)} call {_quoted(tool_format.tail)})*"
    return [
        f"calls: {_quoted(tool_format.start)} rest",
        f"rest: {spell(tool_format.opening)} call more",
        f"call: {calls}",
        f"more: {_quoted(tool_format.tail)} {further} {_quoted(tool_format.closing)}",
    ]


def _shape_rule(shape: Shape) -> str:
    from llguidance import gbnf_to_lark, regex_to_lark

    value = shape.value
    if shape.kind == "json":
        return answer_rule(json.loads(value) if isinstance(value, str) else value)
    if shape.kind == "choice":
        if not value:
            raise GrammarError("there is nothing to choose from")
        return " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
    if shape.kind == "regex":
        return f"/{regex_to_lark(value, 'dw')}/" if value else '""'
    try:
        lark = gbnf_to_lark.any_to_lark(value)
    except Exception as error:  # its parser raises bare Exceptions
        raise GrammarError(one_line(error)) from None
    _check(lark)  # by itself, so that it cannot close the braces around it
    return f"%lark {{\n{lark}\n}}"


def _check_each_tool(answer_format: AnswerFormat) -> None:
    """So that the error names the tool that does not compile."""
    for tool in answer_format.tools:
        with _errors_in("tools", f" ({tool.name})"):
            _check(f"start: {arguments_rule(tool)}")


def _check(lark: str) -> None:
    byte_token_table().compile(lark)


@contextmanager
def _errors_in(field: str, detail: str = "") -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ApiError(f"Invalid {field}{detail}: it is nested too deeply.", param=field) from None
    except (GrammarError, ValueError) as error:
        problem = re.sub(r"^(at \d+\(\d+\): |failed to compile JSON schema: )+", "", one_line(error))
        raise ApiError(f"Invalid {field}{detail}: {problem:.300}.", param=field) from None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _lexemes(text: str) -> str:
    return " ".join(map(_quoted, _JSON_LEXEME.findall(text)))

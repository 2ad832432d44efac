"""Writes the one grammar that an answer is held to: reasoning, then text of the wanted shape or tool calls."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from heddle.api.engine.types import Shape
from heddle.api.errors import ApiError
from heddle.api.inputs.template_probe import END_THINK, THINK
from heddle.api.outputs.parser import Layout
from heddle.api.structured.json_schema import answer_rule, arguments_rule
from heddle.core.errors import one_line
from heddle.core.sampling.grammar import GrammarError, byte_token_table

_JSON_LEXEME = re.compile(r'"[^"]*"|.', re.DOTALL)


def write_grammar(layout: Layout) -> str:
    """Raises ApiError unless it compiles. A hostile layout can hang or crash it, so it runs in a sandbox."""
    rules = ["ANY: /(?s:.*)/", f"NO_THOUGHT: ANY & ~({_quoted(THINK)} ANY)"]
    if layout.shape:
        with _blaming(layout.shape.field):
            rules.append(f"shaped: {_shape_rule(layout.shape)}")
    for number, tool in enumerate(layout.tools):
        with _blaming("tools", f" ({tool.name})"):
            rules.append(f"arguments_{number}: {arguments_rule(tool)}")
    body = _body(layout, rules, "body", "ANY")
    # The reader drops the newlines after the reasoning. Free text covers them itself.
    gap = r"/\n{1,2}/? " if layout.shape or layout.required else ""
    if layout.thought == "none":
        rules.append(f"start: {body}")
    elif layout.thought == "begun":
        rules += [f"start: thought {gap}{body}", f"thought[lazy]: ANY {_quoted(END_THINK)}"]
    else:
        rules.append(f"start: thought {gap}{body} | {_body(layout, rules, 'direct', 'NO_THOUGHT')}")
        rules.append(f"thought[lazy]: {_quoted(THINK)} ANY {_quoted(END_THINK)}")
    lark = "\n".join([*rules, *_call_rules(layout)])
    try:
        _check(lark)
    except GrammarError:
        _find_culprit(layout)
        with _blaming(layout.field):
            raise
    return lark


def _body(layout: Layout, rules: list[str], name: str, text: str) -> str:
    """Adds the rule `name`, for what follows any reasoning. Its free text has to match the terminal `text`."""
    form, ways = layout.form, []
    if layout.required or layout.shape:
        ways += ["calls"] * bool(layout.tools) + ["shaped"] * (not layout.required)
    elif form and form.start:
        start = _quoted(form.start)
        rules.append(f"{name.upper()}: {text} & ~(ANY {start} ANY)")
        ways.append(f"{name.upper()}?")
        if layout.tools:
            rules.append(f"{name}_lead[lazy]: {text} & (ANY {start})")
            ways.append(f"{name}_lead rest")
    elif layout.tools:
        heads = [_quoted(head) for head in layout.first_heads]
        rules.append(rf"{name.upper()}: {text} & ~(/\n*/ ({' | '.join(heads)}) ANY)")
        rules += [rf"{name}_{number}[lazy]: /\n*/ {head}" for number, head in enumerate(heads)]
        ways += [f"{name.upper()}?", *(f"{name}_{number} arguments_{number} more" for number in range(len(heads)))]
    else:
        ways.append(f"{text}?")
    rules.append(f"{name}: {' | '.join(ways)}")
    return name


def _call_rules(layout: Layout) -> list[str]:
    if not (form := layout.form) or not layout.tools:
        return []
    heads = [form.head_of(tool.name) for tool in layout.tools]
    # The lexer never steps back. Where a call may begin like the JSON beside it, both need the same lexemes.
    spell = _lexemes if layout.shape and not form.start else _quoted
    calls = " | ".join(f"{spell(head)} arguments_{number}" for number, head in enumerate(heads))
    further = f"({_quoted(form.between)} call {_quoted(form.tail)})*" if layout.parallel and form.between else ""
    return [
        f"calls: {_quoted(form.start)} rest",
        f"rest: {spell(form.opening)} call more",
        f"call: {calls}",
        f"more: {_quoted(form.tail)} {further} {_quoted(form.closing)}",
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


def _find_culprit(layout: Layout) -> None:
    for tool in layout.tools:
        with _blaming("tools", f" ({tool.name})"):
            _check(f"start: {arguments_rule(tool)}")


def _check(lark: str) -> None:
    byte_token_table().compile(lark)


@contextmanager
def _blaming(field: str, detail: str = "") -> Iterator[None]:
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

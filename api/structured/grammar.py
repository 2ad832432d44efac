"""Writes the one grammar that an answer is held to: reasoning, then text of the wanted shape or tool calls."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from heddle.api.engine.types import Shape, Tool
from heddle.api.errors import ApiError
from heddle.api.formats import harmony
from heddle.api.formats.arguments import ArgumentTypes
from heddle.api.formats.call_syntax import BLANK, CallSyntax, Phrases, any_word, literal, pattern_of, word_pattern
from heddle.api.outputs.answer_format import AnswerFormat
from heddle.api.structured.exact import without_position
from heddle.api.structured.json_schema import answer_rule
from heddle.core.errors import one_line
from heddle.core.sampling.grammar import GrammarError, byte_token_table

MAX_SPACING = 24  # characters in a row outside free text, since a model that may write them without end often does


def write_grammar(answer_format: AnswerFormat) -> str:
    """Raises ApiError unless it compiles. A hostile format can hang or crash it, so it runs in a sandbox."""
    rules = ["ANY: /(?s:.*)/", f"SPACE: /{BLANK}{{1,{MAX_SPACING}}}/"]
    if answer_format.shape:
        with _errors_in(answer_format.shape.field):
            rules.append(f"shaped: {_shape_rule(answer_format.shape)}")
    for number, tool in enumerate(answer_format.tools):
        with _errors_in("tools", f" ({tool.name})"):
            rules.append(f"arguments_{number}: {_arguments_rule(answer_format, tool)}")
    if answer_format.in_channels:
        rules += harmony.answer_rules(answer_format)
    else:
        rules += [*_answer_rules(answer_format), *_call_rules(answer_format)]
    lark = "\n".join(rules)
    try:
        _check(lark)
    except GrammarError:
        _check_each_tool(answer_format)
        with _errors_in(answer_format.field):
            raise
    return lark


def argument_types(answer_format: AnswerFormat) -> dict[str, ArgumentTypes]:
    """What the parser has to know of the schemas that a grammar was written for."""
    if not answer_format.tool_format:
        return {}
    types = {tool.name: answer_format.tool_format.arguments.types(tool) for tool in answer_format.tools}
    return {name: each for name, each in types.items() if each != ArgumentTypes()}


def _arguments_rule(answer_format: AnswerFormat, tool: Tool) -> str:
    assert answer_format.tool_format
    return answer_format.tool_format.arguments.rule(tool)


def _answer_rules(answer_format: AnswerFormat) -> Iterator[str]:
    start = _quoted(answer_format.reasoning_format.start)
    # The parser drops the whitespace before the reasoning, and the newlines after it. Free text covers those itself.
    is_free = not (answer_format.call_required or answer_format.shape)
    after = "" if is_free else "SPACE?" if answer_format.call_required else r"/\n{1,2}/?"
    yield from _body_rules(answer_format, "body", "ANY")
    if answer_format.reasoning == "none":
        yield "start: body"
    elif answer_format.reasoning == "begun":
        yield "start: reasoned"
        yield from _reasoned_rules(answer_format, "", after)
    elif is_free:
        yield "start: reasoned | direct"
        yield from _reasoned_rules(answer_format, f"/{BLANK}*/ {start}", after)
        yield f"NO_THOUGHT: ANY & ~(/{BLANK}*/ {start} ANY)"
        yield from _body_rules(answer_format, "direct", "NO_THOUGHT")
    else:
        # Whitespace may lead only where the answer can follow it too, or else it would bind the model to reason.
        before = "SPACE?" if answer_format.call_required or answer_format.is_json else ""
        yield f"start: {before} (reasoned | body)"
        yield from _reasoned_rules(answer_format, start, after)


def _reasoned_rules(answer_format: AnswerFormat, opening: str, after: str) -> Iterator[str]:
    """The rule `reasoned`, for an answer with reasoning. `after` follows the marker that closes it."""
    yield f"thought[lazy]: {opening} ANY {_quoted(answer_format.reasoning_format.end)}"
    if answer_format.reasoning_exit:
        yield f"open_thought[lazy]: {opening} ANY {_quoted(answer_format.reasoning_exit)}"
        yield f"reasoned: thought {after} body | open_thought call_from_name more"
    else:
        yield f"reasoned: thought {after} body"


def _body_rules(answer_format: AnswerFormat, name: str, text: str) -> Iterator[str]:
    """The rule `name`, for what follows any reasoning. Its free text has to match the terminal `text`."""
    tool_format = answer_format.tool_format
    alternatives = []
    if answer_format.call_required or answer_format.shape:
        if answer_format.tools:
            alternatives.append("calls")
        if not answer_format.call_required:
            # A call without a start may begin with whitespace, which must not bind the model to one.
            is_spaced = answer_format.is_json and answer_format.tools and tool_format and not tool_format.needs_start
            alternatives.append("SPACE? shaped" if is_spaced else "shaped")
    else:
        if tool_format and answer_format.tools and not tool_format.needs_start:
            text += " & ~(BARE_HEAD ANY)"
            alternatives.append("bare_calls")
        if tool_format and tool_format.start:
            if answer_format.tools:
                yield f"{name}_lead[lazy]: {text} & (ANY {_quoted(tool_format.start)})"
                alternatives.append(f"{name}_lead rest")
            text += f" & ~(ANY {_quoted(tool_format.start)} ANY)"
        yield f"{name.upper()}: {text}"
        alternatives.append(f"{name.upper()}?")
    yield f"{name}: {' | '.join(alternatives)}"


def _call_rules(answer_format: AnswerFormat) -> Iterator[str]:
    """The lexer never steps back. A call may begin like the JSON beside it, so each of its words is a lexeme."""
    tool_format = answer_format.tool_format
    if not tool_format or not answer_format.tools:
        return
    syntax = CallSyntax.of(tool_format)
    prefix, suffix = any_word(syntax.name_prefixes), any_word(syntax.name_suffixes)
    names = [literal(tool_format.spelling_of(tool.name)) for tool in answer_format.tools]

    def calls_after(lead: str) -> str:
        return " | ".join(f"/{lead}{name}{suffix}/ after_name arguments_{number}" for number, name in enumerate(names))

    further, trailing = "", f"/{BLANK}/?"  # a model that wants to write on would use up any more whitespace
    if answer_format.parallel_calls and tool_format.between is not None:
        further = f"({_words(syntax.between)} call {_words(syntax.tails)})*"
        trailing = "SPACE?"  # so that whitespace does not bind the model to another call
    # A lazy lexeme wins over all others, so that what the parser takes for a call cannot go on as the shape.
    start = "start_marker" if tool_format.needs_start else "start_marker?" if tool_format.start else ""
    if start:
        yield f"start_marker[lazy]: {_quoted(tool_format.start)}"
    keys = sorted({word for words in syntax.after_name for word in words if len(word) > 1})  # such as "arguments"
    yield from (f"key_{number}[lazy]: /{word_pattern(word)}/" for number, word in enumerate(keys))
    yield f"after_name: {_words(syntax.after_name, keys)} SPACE?"
    yield f"calls: {start} rest"
    yield f"rest: {_words(syntax.opening)} call more"
    yield f"call: {_words(syntax.before_name)} SPACE? ({calls_after(prefix)})"
    if answer_format.reasoning_exit:
        yield f"call_from_name: {calls_after('')}"
    yield f"more: {_words(syntax.tails)} {further} {_words(syntax.closing)} {trailing}"
    if not (tool_format.needs_start or answer_format.call_required or answer_format.shape):
        yield from _bare_call_rules(syntax, names)


def _bare_call_rules(syntax: CallSyntax, names: list[str]) -> Iterator[str]:
    """Without a start, an answer may be free text until a whole head is written. So that is one lexeme."""
    yield f"BEFORE_NAME: /{pattern_of(syntax.opening)}{syntax.up_to_name()}/"
    yield f"AFTER_NAME: /{syntax.from_name()}/"
    yield f"BARE_HEAD: BEFORE_NAME /{'|'.join(names)}/ AFTER_NAME"
    yield from (f"bare_head_{number}[lazy]: BEFORE_NAME /{name}/ AFTER_NAME" for number, name in enumerate(names))
    calls = (f"bare_head_{number} SPACE? arguments_{number}" for number in range(len(names)))
    yield f"bare_calls: ({' | '.join(calls)}) more"


def _words(phrases: Phrases, keys: Sequence[str] = ()) -> str:
    def lexeme(word: str) -> str:
        return f"key_{keys.index(word)}" if word in keys else f"/{word_pattern(word)}/"

    alternatives = (" ".join(f"SPACE? {lexeme(word)}" for word in words) or '""' for words in phrases)
    return f"({' | '.join(alternatives)})"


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
            _check(f"start: {_arguments_rule(answer_format, tool)}")


def _check(lark: str) -> None:
    byte_token_table().compile(lark)


@contextmanager
def _errors_in(field: str, detail: str = "") -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ApiError(f"Invalid {field}{detail}: it is nested too deeply.", param=field) from None
    except (GrammarError, ValueError) as error:
        problem = without_position(one_line(error))
        raise ApiError(f"Invalid {field}{detail}: {problem:.300}.", param=field) from None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

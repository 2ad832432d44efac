"""Finds out what a chat template supports by rendering probes with it."""

from contextlib import suppress
from typing import TYPE_CHECKING, get_args

from msgspec import Struct
from msgspec.structs import replace

from heddle.api.engine.types import Chat, Message, Tool, ToolCall
from heddle.api.formats import harmony
from heddle.api.formats.history import MessageStyle, ReasoningPlace, styled, with_model_ids
from heddle.api.formats.traits import CallTraits, TemplateTraits
from heddle.api.inputs.reasoning import EFFORTS, HARMONY, REASONING_FORMATS, ReasoningFormat, reasoning_format_in
from heddle.api.inputs.templates import Template, render_unchanged
from heddle.api.inputs.tools import ToolFormat

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer

_QUESTION = Message("user", "Why?")
_ANSWER = Message("assistant", "Because.")
_RULE = Message("system", "Be terse.")
_THOUGHT = "Hmm, hmm."
_TOOL = Tool("probe", "Probes things.")
_CALL = ToolCall("abc123xyz", _TOOL.name, '{"x": 1}')
_OTHER_CALL = ToolCall("def456uvw", _TOOL.name, '{"x": 86420}')
_CALLING = Message("assistant", "", tool_calls=[_CALL])
_RESULT = Message("tool", "All is well.", tool_call_id=_CALL.id)


class _Renderer(Struct, frozen=True):
    template: Template | None
    tokenizer: "Tokenizer"
    style: MessageStyle = MessageStyle()

    def __call__(self, chat: Chat) -> str:
        """Empty if the template refuses the chat."""
        with suppress(Exception):  # a plugin's function may raise anything at a role that it has never met
            if self.template or self.tokenizer.has_template:
                rendered = render_unchanged(self.template, styled(chat, self.style), self.tokenizer)
                return self.tokenizer.spell(rendered.tokens)
        return ""

    def with_style(self, **fields: object) -> "_Renderer":
        return replace(self, style=replace(self.style, **fields))


class _Native(Struct, frozen=True):
    name: str
    calls: CallTraits
    rendered: _Renderer  # in the style that the template's calls need


def probe_template(template: Template | None, tokenizer: "Tokenizer", formats: dict[str, ToolFormat]) -> TemplateTraits:
    rendered = _with_form_of_content(_Renderer(template, tokenizer))
    source = template.render if template else tokenizer.template_text
    jinja = source if isinstance(source, str) else ""
    reasoning = _reasoning_format(rendered(Chat([_QUESTION])) + jinja, tokenizer)
    generic = next((name for name, tool_format in formats.items() if tool_format.instructions), None)
    candidates = {
        name: tool_format
        for name, tool_format in formats.items()
        if not tool_format.instructions and tool_format.in_channels == (reasoning == HARMONY)
    }
    native = _native_format(rendered, candidates)
    native_format = formats[native.name] if native else None
    markup = [text for name in (native and native.name, generic) if name for text in formats[name].texts]
    if reasoning:
        markup += harmony.MARKERS if reasoning == HARMONY else [reasoning.start, reasoning.end]
        rendered = _with_reasoning_place(native.rendered if native else rendered, reasoning)
    elif native:
        rendered = native.rendered
    takes_system = _RULE.text in rendered(Chat([_RULE, _QUESTION]))
    late_rule = rendered(Chat([_QUESTION, _ANSWER, _RULE, _QUESTION]))
    end_tokens = map(tokenizer.control_token, native_format.end_tokens if native_format else ())
    return TemplateTraits(
        tool_format_name=native.name if native else generic,
        native_tool_format=native_format,
        generic_tool_format=formats[generic] if generic else None,
        calls=native.calls if native else CallTraits(),
        style=rendered.style,
        reasoning_format=reasoning,
        efforts=_efforts(rendered, reasoning) if "reasoning_effort" in jinja else [],
        has_thinking_switch=rendered(Chat([_QUESTION], thinking=True)) != rendered(Chat([_QUESTION], thinking=False)),
        takes_system=takes_system,
        takes_late_system=_RULE.text in late_rule.partition(_ANSWER.text)[2],
        loses_late_system=bool(jinja) and takes_system and _RULE.text not in late_rule,
        marker_tokens=frozenset(token for token in tokenizer.special if tokenizer.spell([token]) in " ".join(markup)),
        end_tokens=frozenset(token for token in end_tokens if token is not None),
    )


def _with_form_of_content(rendered: _Renderer) -> _Renderer:
    chat = Chat([_QUESTION])
    with_parts = rendered.with_style(needs_parts=True)
    return with_parts if _QUESTION.text not in rendered(chat) and _QUESTION.text in with_parts(chat) else rendered


def _reasoning_format(template_text: str, tokenizer: "Tokenizer") -> ReasoningFormat | None:
    if HARMONY.start in template_text:
        return HARMONY
    in_vocabulary = (each for each in REASONING_FORMATS if tokenizer.control_token(each.end) is not None)
    return reasoning_format_in(template_text) or next(in_vocabulary, None)


def _with_reasoning_place(rendered: _Renderer, markers: ReasoningFormat) -> _Renderer:
    """Templates keep the reasoning of the last turn, or of one with calls."""
    chats = [
        Chat([_QUESTION, replace(_ANSWER, reasoning=_THOUGHT)], open_reply=False),
        Chat([_QUESTION, replace(_CALLING, reasoning=_THOUGHT), _RESULT]),
    ]
    for place in get_args(ReasoningPlace):
        candidate = rendered.with_style(reasoning_place=place)
        if any(_unspaced(markers.start + _THOUGHT) in _unspaced(candidate(chat)) for chat in chats):
            return candidate
    return rendered


def _efforts(rendered: _Renderer, reasoning: ReasoningFormat | None) -> list[str]:
    if reasoning == HARMONY:  # its template writes any word into the prompt
        return list(harmony.EFFORTS)
    prompts = {effort: text for effort in EFFORTS if (text := rendered(Chat([_QUESTION], effort=effort)))}
    known = list(prompts)
    # GLM's takes any word but "high" for its greatest effort, so "low" would ask for more than "high" does.
    lesser = [effort for effort in known if prompts[effort] != prompts[known[-1]]]
    return lesser + known[known.index(lesser[-1]) + 1 :] if lesser else known


def _native_format(rendered: _Renderer, formats: dict[str, ToolFormat]) -> _Native | None:
    """The first format in which the template writes an earlier call, or else whose sign its prompt has."""
    for as_text in False, True:
        candidate = rendered.with_style(arguments_as_text=as_text, keeps_ids=True)
        if name := _written_format(candidate, formats):
            candidate = _with_place_of_results(candidate)
            return _Native(name, _call_traits(candidate, formats[name]), candidate)
    text = rendered(Chat([_QUESTION, _ANSWER, _RESULT], tools=[_TOOL]))
    shows_tools = _TOOL.description in text
    for name, tool_format in formats.items():
        is_signed = tool_format.sign and tool_format.sign in text and _RESULT.text in text
        if is_signed and (shows_tools or _can_list_tools(rendered, tool_format)):
            calls = CallTraits(shows_tools=shows_tools, writes_calls=False)
            return _Native(name, calls, rendered.with_style(keeps_ids=True))
    return None


def _written_format(rendered: _Renderer, formats: dict[str, ToolFormat]) -> str | None:
    texts: dict[str, str] = {}  # by the form of the ids
    for each in formats.values():
        if each.call_id not in texts:
            texts[each.call_id] = rendered(Chat(with_model_ids([_QUESTION, _CALLING, _RESULT], each), tools=[_TOOL]))
    usable = {
        name: each
        for name, each in formats.items()
        if _TOOL.description in texts[each.call_id] or _can_list_tools(rendered, each)
    }
    for name, each in usable.items():
        if _probe_call(each, each.head) in texts[each.call_id]:
            return name
    # A format that nothing sets apart would be found within the calls of many others.
    for name, each in usable.items():
        calls = [_unspaced(_probe_call(each, head)) for head in each.heads]
        if (each.needs_start or each.in_channels) and any(call in _unspaced(texts[each.call_id]) for call in calls):
            return name
    return None


def _with_place_of_results(rendered: _Renderer) -> _Renderer:
    """A template that reads results in the message of their calls may take a tool's message for just another turn."""
    holding = rendered.with_style(holds_results=True)
    chat = Chat([_QUESTION, _CALLING, _RESULT], tools=[_TOOL])
    before, result, _ = holding(chat).partition(_RESULT.text)
    return holding if result and not rendered(chat).startswith(before + result) else rendered


def _can_list_tools(rendered: _Renderer, tool_format: ToolFormat) -> bool:
    """Distilled models have their teacher's template, but neither its tools' tokens nor its training with them."""
    return bool(tool_format.listing) and rendered.tokenizer.control_token(tool_format.start) is not None


def _probe_call(tool_format: ToolFormat, head: str) -> str:
    start = tool_format.start if tool_format.needs_start else ""
    return replace(tool_format, start=start, head=head, tail="", closing="").write([_CALL]).text


def _call_traits(rendered: _Renderer, tool_format: ToolFormat) -> CallTraits:
    def turn(*messages: Message) -> str:
        return rendered(Chat([_QUESTION, *messages, _RESULT], tools=[_TOOL]))

    with_text = turn(replace(_CALLING, content=_ANSWER.text))
    two_calls = turn(replace(_CALLING, tool_calls=[_CALL, _OTHER_CALL]))
    lone_result = turn(_ANSWER)
    with_rule = rendered(Chat([_RULE, _QUESTION, _CALLING, _RESULT], tools=[_TOOL]))
    return CallTraits(
        shows_tools=_TOOL.description in turn(_CALLING),
        drops_later_calls=bool(two_calls) and "86420" not in two_calls,
        drops_lone_results=rendered.style.holds_results or (bool(lone_result) and _RESULT.text not in lone_result),
        drops_system=bool(with_rule) and _RULE.text not in with_rule,
        text_follows_results=_ANSWER.text in with_text.partition(_RESULT.text)[2],
        joins_text_and_calls=_ANSWER.text + tool_format.start in turn(_ANSWER, _CALLING),
    )


def _unspaced(text: str) -> str:
    return "".join(text.split())

"""Decides what a chat's answer may consist of, and how its reasoning is held to a budget."""

from heddle.api.engine.types import Chat, Shape
from heddle.api.formats import harmony
from heddle.api.formats.traits import TemplateTraits
from heddle.api.inputs.reasoning import HARMONY, THINK
from heddle.api.inputs.tools import distinct
from heddle.api.outputs.answer_format import AnswerFormat
from heddle.core.plan import ThinkingBudget


def chat_format(
    traits: TemplateTraits, chat: Chat, prompt_end: str, shape: Shape | None = None, thinking_tokens: int | None = None
) -> AnswerFormat:
    reasoning = traits.reasoning_after(chat, prompt_end)
    markers = traits.reasoning_format_for(chat) or THINK
    if reasoning == "possible" and chat.wants_thinking is False:  # and yet the prompt has not closed the reasoning
        if markers != HARMONY and (shape or chat.tool_choice == "required"):
            reasoning = "none"  # the grammar leaves no room for it
        elif markers == HARMONY or chat.tools:
            thinking_tokens = 0
    return AnswerFormat(
        reasoning=reasoning,
        reasoning_format=markers,
        thinking_tokens=None if reasoning == "none" else thinking_tokens,
        shape=shape,
        tool_format=traits.tool_format_for(chat) if chat.tools else None,
        tools=distinct(chat.callable_tools),
        call_required=chat.tool_choice == "required",
        parallel_calls=chat.parallel_calls,
    )


def thinking_budget(answer_format: AnswerFormat) -> ThinkingBudget | None:
    if answer_format.thinking_tokens is None:
        return None
    markers = answer_format.reasoning_format
    # Where no grammar leads the model from its reasoning to an answer, it could open the same channel again.
    reopens = answer_format.in_channels and not answer_format.needs_grammar
    return ThinkingBudget(
        tokens=answer_format.thinking_tokens,
        start=markers.start.encode(),
        end=markers.end.encode(),
        closing=(harmony.TO_ANSWER if reopens else markers.end).encode(),
        exit=answer_format.reasoning_exit.encode(),
        begun=answer_format.reasoning == "begun",
        reopens=reopens,
    )

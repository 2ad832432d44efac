"""A request's second step: each prompt gets its tokens, the format of its answer, and a grammar for that."""

from msgspec import Struct
from msgspec.structs import replace

from heddle.api.engine.types import Chat, Prompt
from heddle.api.engine.validation import Request, check_size
from heddle.api.errors import ApiError
from heddle.api.inputs.prompt_encoder import Encoding, TokenizedPrompt
from heddle.api.inputs.reasoning import THINK
from heddle.api.inputs.tools import distinct
from heddle.api.outputs.answer_format import AnswerFormat
from heddle.core.plan import Grammar, ThinkingBudget

# Over all choices of one job.
MAX_PROMPT_TOKENS = 2**22
MAX_LOGPROBS = 2**22
MAX_GRAMMAR_CHARACTERS = 2**24  # each task carries its own copy

PROMPT_END = 16  # tokens, in which a template may have opened or closed the reasoning


class PreparedPrompt(Struct, frozen=True):
    prompt: TokenizedPrompt
    max_tokens: int
    answer_format: AnswerFormat
    grammar: Grammar | None
    thinking_budget: ThinkingBudget | None
    continues_turn: bool  # it is a chat that ends in a tool's result


class PreparedRequest(Struct, frozen=True):
    request: Request
    prompts: list[PreparedPrompt]


async def prepare(request: Request) -> PreparedRequest:
    """The limits are checked prompt by prompt, so that a job beyond them is refused early."""
    prepared = []
    totals = _Totals(request)
    for prompt in request.job.prompts:
        tokenized = await _tokenize(request, prompt)
        max_tokens = _max_tokens(request, len(tokenized.tokens))
        totals.add_tokens(len(tokenized.tokens), max_tokens)
        answer_format = _answer_format(request, prompt, tokenized.tokens[-PROMPT_END:].tolist())
        budget = _thinking_budget(request, answer_format, max_tokens)
        grammar = Grammar("", answer_format.marker_tokens) if budget else None
        if answer_format.needs_grammar:
            grammar = await _grammar(request, answer_format)
            totals.add_grammar(grammar)
        continues_turn = isinstance(prompt, Chat) and prompt.messages[-1].role == "tool"
        prepared.append(PreparedPrompt(tokenized, max_tokens, answer_format, grammar, budget, continues_turn))
    return PreparedRequest(request, prepared)


class _Totals:
    def __init__(self, request: Request) -> None:
        self._job = request.job
        self._best_of = request.best_of
        self._prompt_tokens = self._reported_tokens = self._grammar_characters = 0

    def add_tokens(self, prompt_length: int, max_tokens: int) -> None:
        self._prompt_tokens += self._best_of * prompt_length
        check_size("prompt", "prompt tokens over all choices", self._prompt_tokens, MAX_PROMPT_TOKENS)
        self._reported_tokens += self._best_of * (max_tokens + (prompt_length if self._job.echo else 0))
        if self._job.logprobs is not None and self._reported_tokens:
            logprobs = self._reported_tokens * (1 + self._job.logprobs)
            check_size("logprobs", "logprobs, given max_tokens", logprobs, MAX_LOGPROBS)

    def add_grammar(self, grammar: Grammar) -> None:
        self._grammar_characters += self._best_of * len(grammar.lark)
        check_size("n", "characters of grammar over all choices", self._grammar_characters, MAX_GRAMMAR_CHARACTERS)


async def _tokenize(request: Request, prompt: Prompt) -> TokenizedPrompt:
    encoding = Encoding(
        reserved=0 if request.options.max_tokens == 0 else 1,
        bare=request.job.bare,
        echo=request.job.echo,
        skip_special=request.options.skips_special_tokens,
        keep_last=request.job.truncate_prompt_tokens,
    )
    return await request.model.prompts.tokenize(prompt, request.caller.name, encoding)


def _max_tokens(request: Request, prompt_length: int) -> int:
    room = request.model.base.context - prompt_length
    asked = request.options.max_tokens
    return room if asked is None or asked < 0 else min(asked, room)


def _answer_format(request: Request, prompt: Prompt, last_tokens: list[int]) -> AnswerFormat:
    if isinstance(prompt, Chat):
        answer_format = _chat_format(request, prompt, last_tokens)
    else:
        answer_format = AnswerFormat(shape=request.job.shape)
    if answer_format.reasoning == "none" and not answer_format.needs_grammar:
        return answer_format  # plain text, in which a marker is a special token like any other
    return replace(answer_format, marker_tokens=request.model.template_traits.marker_tokens)


def _chat_format(request: Request, chat: Chat, last_tokens: list[int]) -> AnswerFormat:
    model = request.model.base
    traits = request.model.template_traits
    reasoning = traits.reasoning_after(chat, model.tokenizer.spell(last_tokens))
    if reasoning == "possible" and chat.wants_thinking is False and (request.job.shape or chat.tools):
        reasoning = "none"  # the grammar enforces that, even if the template has no switch for it
    return AnswerFormat(
        reasoning=reasoning,
        reasoning_format=traits.reasoning_format_for(chat) or THINK,
        shape=request.job.shape,
        tool_format=traits.tool_format_for(chat) if chat.tools else None,
        tools=distinct(chat.callable_tools),
        call_required=chat.tool_choice == "required",
        parallel_calls=chat.parallel_calls,
    )


def _thinking_budget(request: Request, answer_format: AnswerFormat, max_tokens: int) -> ThinkingBudget | None:
    """None where it could never take effect."""
    tokens = request.options.thinking_token_budget
    if tokens is None or not 0 <= tokens < max_tokens or answer_format.reasoning == "none":
        return None
    markers = answer_format.reasoning_format
    return ThinkingBudget(
        tokens=tokens,
        start=markers.start.encode(),
        end=markers.end.encode(),
        closing=markers.end.encode(),
        begun=answer_format.reasoning == "begun",
    )


async def _grammar(request: Request, answer_format: AnswerFormat) -> Grammar:
    model = request.model.base
    for name in ("ignore_eos", "min_tokens"):
        if getattr(request.options, name):
            raise ApiError(f"Invalid {name}: with tools or a format, the grammar ends the answer.", param=name)
    if not request.sampling.stop_tokens or not model.tokenizer.reads_text:
        raise ApiError("Tools and formats need a model that has a tokenizer and an end token.")
    return await model.grammars.compile(answer_format, request.caller.name)

"""What an answer may consist of. Both its grammar and its parser follow from this."""

from msgspec import Struct

from heddle.api.engine.types import Shape, Tool
from heddle.api.formats.arguments import ArgumentTypes
from heddle.api.inputs.reasoning import HARMONY, THINK, ReasoningFormat, ReasoningState
from heddle.api.inputs.tools import ToolFormat


class AnswerFormat(Struct, frozen=True, kw_only=True):
    reasoning: ReasoningState = "none"
    reasoning_format: ReasoningFormat = THINK
    thinking_tokens: int | None = None  # the budget for its reasoning
    shape: Shape | None = None
    tool_format: ToolFormat | None = None  # if the prompt shows any tools
    tools: list[Tool] = []  # those that may be called
    argument_types: dict[str, ArgumentTypes] = {}  # by tool. They come with the grammar, for the parser
    call_required: bool = False
    parallel_calls: bool = True
    marker_tokens: frozenset[int] = frozenset()  # special tokens that count as their text

    @property
    def needs_grammar(self) -> bool:
        return bool(self.shape or self.tool_format)

    @property
    def in_channels(self) -> bool:
        return self.reasoning_format == HARMONY

    @property
    def reasoning_exit(self) -> str:
        """A text that ends open reasoning and begins a call, or empty. A mere mention of the start is not enough."""
        tool_format = self.tool_format
        return tool_format.up_to_name if tool_format and tool_format.ends_reasoning and self.tools else ""

    @property
    def is_json(self) -> bool:
        """Whether its text is JSON, before which whitespace means nothing."""
        return self.shape is not None and self.shape.kind == "json"

    @property
    def field(self) -> str:
        """The request's field that an error in the grammar names."""
        return self.shape.field if self.shape else "tools"

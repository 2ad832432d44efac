"""A request to `/v1/messages`, and its translation into a job."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from heddle.api.plugin import ApiError, Chat, Job, Message, Shape
from heddle.plugins.agents.request import AgentRequest
from heddle.plugins.anthropic.history import Content, Turn, read_turns, system_messages
from heddle.plugins.anthropic.tools import Toolbox, ToolDefinition
from heddle.plugins.openai.sampling import Thinking
from heddle.plugins.openai.unsupported import Neutral, Unsupported, UpToZero


class ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Struct, frozen=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct, frozen=True):
    effort: str | None = None
    format: OutputFormat | None = None


class Kept(Struct, frozen=True):
    type: str
    value: Annotated[int, Meta(ge=0)] = 1


class ContextEdit(Struct, frozen=True):
    type: str
    keep: Kept | Literal["all"] | None = None

    def apply(self, messages: list[Message]) -> list[Message]:
        """Only the last turns that have reasoning keep it. Other edits only allow a server to shorten a long chat."""
        if not self.type.startswith("clear_thinking_"):
            return messages
        keep = self.keep or Kept("thinking_turns")
        if keep == "all" or keep.type == "all":
            return messages
        thinking = [index for index, message in enumerate(messages) if message.reasoning]
        cleared = set(thinking[: max(len(thinking) - keep.value, 0)])
        return [structs.replace(each, reasoning="") if at in cleared else each for at, each in enumerate(messages)]


class ContextManagement(Struct, frozen=True):
    edits: Annotated[list[ContextEdit], Meta(max_length=8)] | None = None  # each one goes through all messages


class MessagesRequest(AgentRequest, frozen=True, kw_only=True):
    messages: list[Turn]
    system: str | list[Content] | None = None
    stop_sequences: list[str] | None = None
    tools: list[ToolDefinition] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of output_config.format
    context_management: ContextManagement | None = None

    compaction: Unsupported = None
    top_logprobs: UpToZero = None
    # With these keys they take up a conversation that the server was to keep.
    resumption: Annotated[dict[str, Any] | None, Neutral(lambda fields: not fields.get("token"))] = None
    thread: Annotated[dict[str, Any] | None, Neutral(lambda fields: not fields.get("previous_message_id"))] = None

    def job(self) -> Job:
        output_format = (self.output_config or OutputConfig()).format or self.output_format
        shape = Shape("json", output_format.schema, "output_config.format") if output_format else None
        stops = [*(self.stop_sequences or ()), *self.stop_strings] if self.stop else self.stop_sequences
        return structs.replace(self, stop=stops).chat_job(self.chat(), shape)

    def chat(self) -> Chat:
        toolbox = Toolbox(self.tools or [])
        messages = self._messages(toolbox)
        continued = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        choice = self.tool_choice or ToolChoice()
        if choice.type == "tool":
            toolbox.switch(choice.name or "", True)
        chat = Chat(
            messages,
            open_reply=not continued,
            continue_last=continued,
            tools=toolbox.offered(),
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=[choice.name or ""] if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            thinking=self.thinking.is_on if self.thinking else None,
            effort=self._effort(),
        )
        return self.extended(chat)

    def budgets(self) -> list[int | None]:
        return [*super().budgets(), self.thinking.budget_tokens if self.thinking else None]

    def _messages(self, toolbox: Toolbox) -> list[Message]:
        if not self.messages:
            raise ApiError("Invalid messages: it is empty.", param="messages")
        messages = system_messages(self.system) + read_turns(self.messages, toolbox)
        for edit in (self.context_management or ContextManagement()).edits or ():
            messages = edit.apply(messages)
        return messages

    def _effort(self) -> str | None:
        """A system message may change it."""
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        return next((config.effort for config in reversed(configs) if config and config.effort), None)

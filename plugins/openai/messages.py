"""A chat's messages in OpenAI's format, with all that SDKs and frameworks put into a history."""

import base64
from collections.abc import Sequence
from typing import Any, Protocol
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from heddle.api.plugin import ApiError, ImagePart, Message, Part, TextPart, unseen
from heddle.plugins.openai.calls import EarlierCall, EarlierInvocation
from heddle.plugins.openai.tools import ToolEntry

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_REASONING_PARTS = "thinking", "reasoning", "redacted_thinking"
_CALL_PARTS = "tool_use", "tool_call", "function_call"  # in which frameworks repeat a message's tool_calls
_MEDIA = {"image": "An image", "audio": "Audio", "video": "A video", "file": "A file"}  # by a word in the part's type


class Sent(Protocol):
    """A message as a dialect has it."""

    def message(self, place: str, follows_result: bool) -> Message: ...


class File(Struct, frozen=True):
    file_data: str | None = None  # a data URL, or bare base64
    filename: str | None = None

    def text(self) -> str | None:
        """None unless the file is plain text in UTF-8."""
        if not self.file_data:
            return None
        is_url = self.file_data.startswith("data:")
        header, _, data = (self.file_data if is_url else f"base64,{self.file_data}").partition(",")
        try:
            content = base64.b64decode(data) if header.endswith("base64") else unquote_to_bytes(data)
            text = content.decode("utf-8-sig")
        except ValueError:
            return None
        if "\0" in text or text.startswith("%PDF-"):
            return None
        return f"{self.filename}\n{text}" if self.filename else text


class ImageUrl(Struct, frozen=True):
    url: str | None = None
    detail: str | None = None  # it changes nothing, since the model's own processor sizes the image


class ContentPart(Struct, frozen=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[ContentPart] | None" = None
    reasoning: str | None = None
    name: str | None = None  # of a tool_reference
    file: File | None = None
    image_url: ImageUrl | str | None = None

    def image_source(self) -> str | None:
        if self.type not in ("image_url", "input_image"):
            return None
        return self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url

    def readable_text(self) -> str | None:
        match self.type:
            case "text" | "input_text" | "output_text":
                return self.text
            case "refusal":
                return self.refusal
            case "tool_reference":
                return self.name
            case "file" if self.file:
                return self.file.text()
        return None

    def reasoning_text(self) -> str:
        if isinstance(self.thinking, list):  # as Mistral has it
            return "".join(part.text or "" for part in self.thinking)
        return self.thinking or self.reasoning or self.text or ""


class ChatMessage(Struct, frozen=True):
    role: str
    content: str | list[str | ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None
    function_call: EarlierInvocation | None = None  # the older form of one tool call
    tools: list[ToolEntry] | None = None  # SGLang offers these beside the request's

    def message(self, place: str, follows_result: bool) -> Message:
        role = role_of(self.role, place)
        if self.role == "function" and not self.name:
            raise ApiError(f"Invalid {place}: a message with the role function needs a name.", param=place)
        if self.content is None and role in ("system", "user"):
            raise ApiError(f"Invalid {place}.content: this field is required.", param=f"{place}.content")
        parts, thoughts = self._parts_and_thoughts(role, is_agents(role, follows_result), place)
        if self.refusal:
            parts.append(TextPart(self.refusal))
        earlier = self.tool_calls or []
        if not earlier and self.function_call and self.function_call.name:
            earlier = [EarlierCall(self.function_call)]
        return Message(
            role,
            parts[0].text if len(parts) == 1 and isinstance(parts[0], TextPart) else parts or "",
            self.name,
            reasoning=self.reasoning_content or self.reasoning or "\n".join(filter(None, thoughts)),
            tool_calls=[call.call(place) for call in earlier],
            tool_call_id=self.tool_call_id,
        )

    def _parts_and_thoughts(self, role: str, from_agent: bool, place: str) -> tuple[list[Part], list[str]]:
        if not isinstance(self.content, list):
            return [TextPart(self.content)] if self.content else [], []
        parts: list[Part] = []
        thoughts = []
        for index, part in enumerate(self.content):
            if isinstance(part, str):
                parts.append(TextPart(part))
            elif (source := part.image_source()) is not None:
                parts.append(ImagePart(source, f"{place}.content[{index}]", from_agent))
            elif role == "assistant" and part.type in _REASONING_PARTS:
                thoughts.append(part.reasoning_text())
            elif not (self.tool_calls and part.type in _CALL_PARTS):
                parts.append(_text_part(part, from_agent, place))
        return parts, thoughts


def role_of(name: str, place: str) -> Any:
    if name not in _ROLES:
        problem = f"expected one of {', '.join(_ROLES)}, got {name!r:.50}"
        raise ApiError(f"Invalid {place}.role: {problem}.", param=f"{place}.role")
    return _ROLES[name]


def read_messages(sent: Sequence[Sent]) -> list[Message]:
    messages: list[Message] = []
    for index, message in enumerate(sent):
        messages.append(message.message(f"messages[{index}]", bool(messages) and messages[-1].role == "tool"))
    return messages


def is_agents(role: str, follows_result: bool) -> bool:
    """Where an API's results hold only text, agents put a tool's images into a user's message after the result."""
    return follows_result or role in ("tool", "assistant")


def _text_part(part: ContentPart, from_agent: bool, place: str) -> TextPart:
    """A person can leave out what the model cannot read, but an agent sends its history again as it is."""
    text = part.readable_text()
    if text is not None:
        return TextPart(text)
    if from_agent and part.type != "text":
        return unseen(next((what for word, what in _MEDIA.items() if word in part.type), "Other content"))
    problem = f"a part needs text, an image_url or a file of plain text, and one of type {part.type!r:.50} has none"
    raise ApiError(f"Invalid {place}.content: {problem}.", param=f"{place}.content")

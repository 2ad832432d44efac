"""A user's own prompts, one JSON object on each line."""

import io
import json
import random
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from heddle.perf.loadgen.workloads import Message, Prompt, Request, Workload

Limit = Annotated[int, Meta(ge=1)] | None


class _Part(Struct, frozen=True):
    type: Literal["text"]
    text: str


class _Message(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]

    def flattened(self) -> Message:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return Message("system" if self.role == "developer" else self.role, text)


class _Line(Struct, frozen=True):
    prompt: str | None = None
    messages: list[_Message] | None = None
    max_tokens: Limit = None
    max_completion_tokens: Limit = None
    max_new_tokens: Limit = None

    def __post_init__(self) -> None:
        if bool(self.prompt) == bool(self.messages):
            raise ValueError("It needs either a `prompt` or `messages`, and not an empty one")
        if self.messages and self.messages[-1].role != "user":
            raise ValueError("Its last message is not the user's, so there is nothing to answer")

    def tagged(self, tag: str) -> Prompt:
        """The prompt, with the tag at its very start."""
        if not self.messages:
            return f"{tag}{self.prompt}"
        first, *rest = (message.flattened() for message in self.messages)
        return [Message(first.role, tag + first.content), *rest]


class PromptFile:
    def __init__(self, path: Path, seed: int) -> None:
        """Raises a ValueError that names the first bad line."""
        self.path = path
        self._seed = seed
        self._lines: dict[int, _Line] = {}  # by line number
        data = path.read_bytes()
        try:
            text = data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            number = error.object.count(b"\n", 0, error.start) + 1
            raise ValueError(f"{path}, line {number}: it is not Unicode. Save the file as UTF-8.") from None
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            if line := line.lstrip("\ufeff").strip():  # concatenated files keep their byte order marks
                try:
                    self._lines[number] = msgspec.json.decode(line, type=_Line, strict=False)
                except msgspec.DecodeError as error:
                    example = '{"prompt": "Hello", "max_tokens": 64}'
                    raise ValueError(f"{path}, line {number}: {error}. A line looks like {example}") from None
        if not self._lines:
            raise ValueError(f"{path} has no prompts.")

    def __len__(self) -> int:
        return len(self._lines)

    @property
    def first_chat(self) -> int | None:
        """The number of the first line that has messages."""
        return next((number for number, line in self._lines.items() if line.messages), None)

    def requests(self, workload: Workload, step: int) -> tuple[Prompt, list[Request]]:
        """The lines in order, over and over.

        On each pass but the very first, they start with that pass's own number, so that they miss the prefix cache.
        """
        lines = list(self._lines.values())
        size_rng = random.Random(workload.name)
        requests = []
        for index in range(workload.requests):
            pass_index, line_index = divmod(index, len(lines))
            line = lines[line_index]
            number = random.Random(f"{self._seed} {step} {pass_index}").randrange(10**5, 10**6)
            prompt = line.tagged(f"[{number}] " if step or pass_index else "")
            limit = line.max_completion_tokens or line.max_tokens or line.max_new_tokens
            max_tokens = limit or size_rng.randint(*workload.new_tokens)
            requests.append(Request(prompt, max_tokens, seed=number + index))
        return "", requests

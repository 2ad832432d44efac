"""The four standard workloads, and their prompts."""

import random
import zlib
from pydoc_data.topics import topics
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

Span = tuple[int, int]  # the least and the most


class Message(Struct, frozen=True):
    role: str
    content: str


Prompt = str | list[int] | list[Message]


class Workload(Struct, frozen=True):
    name: str
    clients: int
    requests: int  # or chats, where each has several turns
    prompt_tokens: Span
    new_tokens: Span
    shared_tokens: int = 0  # before each prompt, and sent once beforehand so that a server can cache them
    counts_prompt: bool = False
    turns: int = 1
    rate: float | None = None  # of arrivals a second, in an open loop, which has no number of clients
    sizes: str = ""  # in words, where they are not the workload's own

    def counted(self, prompt_tokens: int, new_tokens: int) -> int:
        return max(prompt_tokens - self.shared_tokens, 0) if self.counts_prompt else new_tokens


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("solo", clients=1, requests=3, prompt_tokens=(32, 32), new_tokens=(128, 128)),
        Workload("chat", clients=16, requests=48, prompt_tokens=(50, 220), new_tokens=(48, 144)),
        Workload("prefill", clients=1, requests=4, prompt_tokens=(1000, 1000), new_tokens=(1, 1), counts_prompt=True),
        Workload("agent", clients=16, requests=64, prompt_tokens=(16, 48), new_tokens=(32, 64), shared_tokens=1000),
    )
}


class Request(Struct, frozen=True):
    prompt: Prompt
    max_tokens: int
    seed: int
    later: "list[Request]" = []  # the chat's other turns, each with only its own words


class Source(Protocol):
    def requests(self, workload: Workload, step: int) -> tuple[Prompt, list[Request]]:
        """The shared prefix, and the requests. No cache that has seen one step's prompts can answer another's."""


class Prose:
    """English from Python's own manual, in plain words so that any tokenizer spends about the same on each."""

    def __init__(self, seed: int, as_ids: bool = False) -> None:
        """`as_ids` is for a model with no tokenizer: each word becomes a token id that any vocabulary has."""
        self._seed, self._as_ids = seed, as_ids
        text = " ".join(topics[name] for name in sorted(topics))
        self._words = [word for word in text.split() if word.isascii() and word.rstrip(".,").isalpha()]
        self._ordered = sorted(self._words, key=lambda word: (word.isalpha(), len(word), word))
        self.tokens_per_word = 1.0

    def sample(self, words: int) -> Prompt:
        """Picked at even steps by punctuation and length, so that a few words cost what the whole text does."""
        chosen = [self._ordered[(2 * index + 1) * len(self._ordered) // (2 * words)] for index in range(words)]
        random.Random(f"sample {self._seed}").shuffle(chosen)
        return self._prompt(" ".join(chosen))

    def requests(self, workload: Workload, step: int = 0) -> tuple[Prompt, list[Request]]:
        """The seed and the step change the text, but never the sizes."""
        sizes, text = random.Random(workload.name), random.Random(f"{workload.name} {self._seed} {step}")

        def passage(tokens: int) -> str:
            return self._passage(text, max(1, round(tokens / self.tokens_per_word)))

        def turn(before: str = "") -> Request:
            prompt = self._prompt(before + passage(sizes.randint(*workload.prompt_tokens)))
            return Request(prompt, sizes.randint(*workload.new_tokens), text.getrandbits(31))

        shared = passage(workload.shared_tokens) + "\n" if workload.shared_tokens else ""
        return self._prompt(shared), [
            replace(turn(shared), later=[turn() for _ in range(workload.turns - 1)]) for _ in range(workload.requests)
        ]

    def _prompt(self, text: str) -> Prompt:
        return [zlib.crc32(word.encode()) % 256 for word in text.split()] if self._as_ids else text

    def _passage(self, source: random.Random, words: int) -> str:
        """Short runs from all over the manual, after a word or two that keep any two passages from sharing a prefix."""
        chosen = source.choices(self._words, k=2)
        while len(chosen) < words:
            start = source.randrange(len(self._words) - 40)
            chosen += self._words[start : start + 40]
        return " ".join(chosen[:words])

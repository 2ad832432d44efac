"""The four standard workloads, and their prompts."""

import random
import zlib
from pydoc_data.topics import topics

from msgspec import Struct

Prompt = str | list[int]


class Workload(Struct, frozen=True):
    name: str
    clients: int
    requests: int
    prompt_tokens: tuple[int, int]
    new_tokens: tuple[int, int]
    shared_tokens: int = 0  # before each prompt, and sent once beforehand so that a server can cache them
    counts_prompt: bool = False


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


class Prose:
    """English from Python's own manual, in plain words so that any tokenizer spends about the same on each."""

    def __init__(self, seed: int, as_ids: bool = False) -> None:
        """`as_ids` is for a model with no tokenizer: each word becomes a token id that any vocabulary has."""
        self._seed, self._as_ids = seed, as_ids
        text = " ".join(topics[name] for name in sorted(topics))
        self._words = [word for word in text.split() if word.isascii() and word.rstrip(".,").isalpha()]
        self.tokens_per_word = 1.0

    def sample(self, words: int) -> Prompt:
        return self._prompt(self._passage(random.Random(f"sample {self._seed}"), words))

    def requests(self, workload: Workload) -> tuple[Prompt, list[Request]]:
        """The shared prefix, and the requests. The seed changes their text but never their sizes."""
        sizes, text = random.Random(workload.name), random.Random(f"{workload.name} {self._seed}")

        def passage(tokens: int) -> str:
            return self._passage(text, round(tokens / self.tokens_per_word))

        shared = passage(workload.shared_tokens) + "\n" if workload.shared_tokens else ""
        return self._prompt(shared), [
            Request(
                self._prompt(shared + passage(sizes.randint(*workload.prompt_tokens))),
                sizes.randint(*workload.new_tokens),
                text.getrandbits(31),
            )
            for _ in range(workload.requests)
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

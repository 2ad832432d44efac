"""One choice as a list of content blocks, for dialects that announce where each begins and ends."""

from collections.abc import AsyncIterable, AsyncIterator
from typing import Literal

from msgspec import Struct

from heddle.api.engine.types import CallPiece, Delta, Finish


class Block(Struct):
    index: int
    kind: Literal["reasoning", "text", "call"]
    call: CallPiece | None  # its latest piece
    pieces: list[str] = []

    @property
    def text(self) -> str:
        """So far. A call's is its arguments."""
        return "".join(self.pieces)


class Blocks:
    """Yields ("start" | "add" | "end", block, the added text). Afterwards it tells how the answer ended."""

    def __init__(self, generation: AsyncIterable[Delta]) -> None:
        self.all: list[Block] = []
        self.finish: Finish | None = None
        self.stop: str | None = None
        self._generation = generation

    async def __aiter__(self) -> AsyncIterator[tuple[Literal["start", "add", "end"], Block, str]]:
        async for delta in self._generation:
            pieces = [Block(0, "reasoning", None, [delta.reasoning]), Block(0, "text", None, [delta.text])]
            pieces += [Block(0, "call", call, [call.arguments]) for call in delta.calls]
            for piece in (piece for piece in pieces if piece.text):
                if not self.all or _identity(self.all[-1]) != _identity(piece):
                    if self.all:
                        yield "end", self.all[-1], ""
                    self.all.append(Block(len(self.all), piece.kind, piece.call))
                    yield "start", self.all[-1], ""
                self.all[-1].pieces.append(piece.text)
                self.all[-1].call = piece.call
                yield "add", self.all[-1], piece.text
            self.finish, self.stop = delta.finish, delta.stop
        if self.all:
            yield "end", self.all[-1], ""

    async def fold(self) -> "Blocks":
        async for _ in self:
            pass
        return self


def _identity(block: Block) -> object:
    return block.call.index if block.call else block.kind

"""Reads and checks a chat's images off the event loop, in their callers' turns."""

import functools
import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from heddle.api.engine.types import Chat, Message
from heddle.api.errors import ApiError
from heddle.api.inputs.content import ImagePart, TextPart, images_in, joined_parts, unseen
from heddle.api.inputs.fair_thread import FairThread
from heddle.api.inputs.images import fetching
from heddle.api.inputs.images.sources import SourceError, file_in, is_url
from heddle.api.inputs.turns import with_text
from heddle.core.errors import one_line
from heddle.core.tokenization.markup import ImageMark, MarkedText, Piece
from heddle.core.vision import pixels
from heddle.core.vision.families.base import Expansion, ImageLayout

MAX_PIXELS = 2**26  # of one image
MAX_IMAGE_BYTES = 64 * 2**20  # over all choices of one job, since each task carries its own copy
MAX_KNOWN_SIZES = 2**16

_ROLES = "user", "tool"  # of the messages that may hold images


class ImagePolicy(Struct, frozen=True, kw_only=True):
    """Which images a served model takes."""

    max_images: int = 0  # in one prompt
    hosts: list[str] = []  # that may be fetched from
    why_not: str = ""  # it takes none, where more is known than that it is a model of text

    @property
    def text(self) -> str:
        """For the log and `heddle inspect`."""
        if not self.max_images:
            return f"none, since {self.why_not or 'this model reads only text'}"
        urls = f", and URLs of {', '.join(self.hosts)}" if self.hosts else ""
        return f"up to {self.max_images:,} in a prompt, as data{urls}"


class ImageFile(Struct, frozen=True):
    """Its header has been read, and its pixels may yet be broken."""

    place: str
    data: bytes
    digest: bytes
    key: bytes  # of the digest and the scope
    size: tuple[int, int]
    expansion: Expansion


class ImageReader:
    def __init__(self, layout: ImageLayout | None, policy: ImagePolicy) -> None:
        self._layout = layout
        self._policy = policy
        # Two threads, so that an image which was decoded in an earlier turn waits for nobody's decoding.
        self._opening = FairThread("image files")
        self._decoding = FairThread("image pixels")
        self._sizes: OrderedDict[bytes, tuple[int, int]] = OrderedDict()  # of sound files. The event loop writes it

    async def open(self, chat: Chat, caller: str, scope: bytes) -> tuple[Chat, list[ImageFile]]:
        """The chat with a mark for each of the files. It reads only their headers."""
        parts = await self._opening.run(caller, lambda: self._shown_parts(chat))
        files: list[ImageFile] = []
        pieces: list[Piece | TextPart] = []
        for part in parts:
            assert self._layout
            try:
                source = await fetching.fetch(str(part.source), self._policy.hosts) if is_url(part.source) else None
            except SourceError as error:
                if not part.is_result:
                    raise _refusal(part.place, str(error)) from None
                pieces.append(unseen("An image", "its URL was not fetched"))
                continue
            file = await self._opening.run(caller, functools.partial(self._file_of, part, source, scope))
            pieces.append(Piece(self._layout.markup, True, ImageMark(len(files), file.expansion.text)))
            files.append(file)
            check_image_bytes(sum(len(file.data) for file in files))
        return await self._opening.run(caller, lambda: self._marked(chat, iter(pieces))), files

    async def check(self, files: Iterable[ImageFile], caller: str) -> None:
        """Decodes those that their scope has not shown lately."""
        for file in files:
            if file.key not in self._sizes:
                await self._decoding.run(caller, functools.partial(_check_pixels, file))
            self._sizes[file.key] = file.size
            self._sizes.move_to_end(file.key)
            if len(self._sizes) > MAX_KNOWN_SIZES:
                self._sizes.popitem(last=False)

    def close(self) -> None:
        self._opening.close()
        self._decoding.close()

    def _shows(self, message: Message) -> bool:
        return self._layout is not None and message.role in _ROLES

    def _shown_parts(self, chat: Chat) -> list[ImagePart]:
        shown = []
        for message in chat.messages:
            parts = images_in(message.content)
            if self._shows(message):
                shown += parts
            elif refused := next((part for part in parts if not part.is_result), None):
                raise _refusal(refused.place, self._why_not_shown(message))
        if len(shown) > (most := self._policy.max_images):
            problem = f"a prompt may have {most:,} images (--max-images), and this has {len(shown):,}"
            raise _refusal(shown[most].place, problem)
        return shown

    def _why_not_shown(self, message: Message) -> str:
        if self._layout:
            return f"only a user's message or a tool's result may hold an image, and this has the role {message.role}"
        reason = f", since {self._policy.why_not}" if self._policy.why_not else ""
        return f"it is an image, and this model reads only text{reason}"

    def _file_of(self, part: ImagePart, fetched: bytes | None, scope: bytes) -> ImageFile:
        assert self._layout
        with _errors_at(part.place):
            data = file_in(part.source) if fetched is None else fetched
            digest = hashlib.sha256(data).digest()
            key = hashlib.sha256(scope + digest).digest()
            width, height = size = self._sizes.get(key) or pixels.size_of(data)
        if width * height > MAX_PIXELS:
            padding = ", with the padding of a long strip" if max(size) >= 100 * min(size) else ""
            problem = f"an image may have {MAX_PIXELS:,} pixels, and this has {width:,} by {height:,}{padding}"
            raise _refusal(part.place, problem)
        return ImageFile(part.place, data, digest, key, size, self._layout.expand(width, height))

    def _marked(self, chat: Chat, pieces: Iterator[Piece | TextPart]) -> Chat:
        """`pieces` has a mark or a note for each image that is shown."""
        note = unseen("An image", "this message cannot hold one") if self._layout else unseen("An image")
        messages = []
        for message in chat.messages:
            if not isinstance(message.content, str):
                parts = [
                    part if isinstance(part, TextPart) else next(pieces) if self._shows(message) else note
                    for part in message.content
                ]
                text = MarkedText([Piece(each) if isinstance(each, str) else each for each in joined_parts(parts)])
                message = with_text(message, text) if text.images else replace(message, content=text.text)
            messages.append(message)
        return replace(chat, messages=messages)


def check_image_bytes(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        problem = f"a request may have {MAX_IMAGE_BYTES // 2**20} MiB of image files over all choices"
        raise _refusal("messages", f"{problem}, and this has at least {size / 2**20:.1f}")


def _check_pixels(file: ImageFile) -> None:
    with _errors_at(file.place):
        pixels.check(file.data)


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise _refusal(place, str(error)) from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise _refusal(place, f"the image cannot be read: {one_line(error)[:200]}") from None


def _refusal(place: str, problem: str) -> ApiError:
    return ApiError(f"Invalid {place}: {problem}.", param=place)

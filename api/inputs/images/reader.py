"""Reads and checks a chat's images off the event loop, in their callers' turns."""

import functools
import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from heddle.api.engine.types import Chat
from heddle.api.inputs.content import ImagePart, TextPart, unseen
from heddle.api.inputs.fair_thread import FairThread
from heddle.api.inputs.images import fetching
from heddle.api.inputs.images.policy import ImagePolicy, refusal
from heddle.api.inputs.images.sources import SourceError, file_in, is_url
from heddle.core.errors import one_line
from heddle.core.tokenization.markup import ImageMark, Piece
from heddle.core.vision import pixels
from heddle.core.vision.families.base import Expansion, ImageLayout

MAX_PIXELS = 2**26  # of one image
MAX_IMAGE_BYTES = 64 * 2**20  # over all choices of one job, since each task carries its own copy
MAX_KNOWN_SIZES = 2**16


class ImageFile(Struct, frozen=True):
    """An image whose header has been read. Its pixels may yet turn out to be broken."""

    place: str
    data: bytes
    digest: bytes
    key: bytes  # of the digest and the scope
    size: tuple[int, int]
    expansion: Expansion


class ImageReader:
    def __init__(self) -> None:
        # Two threads, so that an image which was decoded in an earlier turn waits for nobody's decoding.
        self._opening = FairThread("image files")
        self._decoding = FairThread("image pixels")
        self._sizes: OrderedDict[bytes, tuple[int, int]] = OrderedDict()  # of files that have been decoded, by key

    async def open(self, chat: Chat, policy: ImagePolicy, caller: str, scope: bytes) -> tuple[Chat, list[ImageFile]]:
        """The chat with a mark for each of the files. It reads only their headers."""
        parts = await self._opening.run(caller, lambda: policy.shown_parts(chat))
        files: list[ImageFile] = []
        pieces: list[Piece | TextPart] = []
        for part in parts:
            assert policy.layout
            try:
                source = await fetching.fetch(str(part.source), policy.hosts) if is_url(part.source) else None
            except SourceError as error:
                if not part.is_result:
                    raise refusal(part.place, str(error)) from None
                pieces.append(unseen("An image", "its URL was not fetched"))
                continue
            file = await self._opening.run(caller, functools.partial(self._file_of, part, source, policy.layout, scope))
            pieces.append(Piece(policy.layout.markup, True, ImageMark(len(files), file.expansion.text)))
            files.append(file)
            check_image_bytes(sum(len(file.data) for file in files))
        return await self._opening.run(caller, lambda: policy.marked(chat, iter(pieces))), files

    async def check(self, files: Iterable[ImageFile], caller: str) -> None:
        """Decodes each file, unless its caller has sent it lately with the same salt."""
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

    def _file_of(self, part: ImagePart, fetched: bytes | None, layout: ImageLayout, scope: bytes) -> ImageFile:
        with _errors_at(part.place):
            data = file_in(part.source) if fetched is None else fetched
            digest = hashlib.sha256(data).digest()
            key = hashlib.sha256(scope + digest).digest()
            width, height = size = self._sizes.get(key) or pixels.size_of(data)
        if width * height > MAX_PIXELS:
            padding = ", with the padding of a long strip" if max(size) >= 100 * min(size) else ""
            problem = f"an image may have {MAX_PIXELS:,} pixels, and this has {width:,} by {height:,}{padding}"
            raise refusal(part.place, problem)
        return ImageFile(part.place, data, digest, key, size, layout.expand(width, height))


def check_image_bytes(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        problem = f"a request may have {MAX_IMAGE_BYTES // 2**20} MiB of image files over all choices"
        raise refusal("messages", f"{problem}, and this has at least {size / 2**20:.1f}")


def _check_pixels(file: ImageFile) -> None:
    with _errors_at(file.place):
        pixels.check(file.data)


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise refusal(place, str(error)) from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise refusal(place, f"the image cannot be read: {one_line(error)[:200]}") from None

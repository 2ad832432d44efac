"""What an ImagePart's source is, and the file that it holds."""

import binascii
import re

SLICE = 2**18  # characters that are decoded at a time, since that holds the GIL
MAX_HEADER = 1024  # characters of a data URL before its comma

_SCHEME = re.compile(r"\s{0,16}([a-zA-Z][a-zA-Z0-9+.-]{0,31}):")  # base64 has no colon
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_SKIPPED = b" \t\r\n="


class SourceError(Exception):
    """Why a source gives no file, as a clause."""


def is_url(source: bytes | str) -> bool:
    """Of any scheme but `data`."""
    return isinstance(source, str) and _scheme(source) not in (None, "data")


def file_in(source: bytes | str) -> bytes:
    """A data URL's media type is not read, since it is often wrong."""
    if not isinstance(source, str):
        return source
    if _scheme(source) is None:
        return _from_base64(source, 0)
    header, comma, _ = source[:MAX_HEADER].partition(",")
    if not comma or not header.rstrip().lower().endswith(";base64"):
        raise SourceError("a data URL has to be like data:image/png;base64,...")
    return _from_base64(source, len(header) + 1)


def _scheme(source: str) -> str | None:
    match = _SCHEME.match(source)
    return match[1].lower() if match else None


def _from_base64(text: str, first: int) -> bytes:
    """In either alphabet, with or without line breaks and padding."""
    pieces = []
    rest = b""
    try:
        for start in range(first, len(text), SLICE):
            letters = rest + text[start : start + SLICE].encode("ascii").translate(_STANDARD_ALPHABET, _SKIPPED)
            whole = len(letters) // 4 * 4
            pieces.append(binascii.a2b_base64(letters[:whole], strict_mode=True))
            rest = letters[whole:]
        pieces.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise SourceError("it is not valid base64, and the server reads no file by its path") from None
    return b"".join(pieces)

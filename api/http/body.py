"""Reads a request's JSON body, within limits that bound the time and the memory that decoding it takes."""

import codecs
import zlib
from typing import Any

import msgspec
from aiohttp import hdrs, web

from heddle.api.errors import ApiError, invalid
from heddle.api.http.call import Call
from heddle.api.http.routes import Route
from heddle.api.inputs.json_values import TOO_MANY, has_too_many_values
from heddle.core.errors import one_line

MAX_BODY = 16 * 2**20
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


async def read_body(call: Call[Any], route: Route) -> Any:
    """Whatever the content type says, since curl's default is not JSON."""
    encoding = call.http.headers.get(hdrs.CONTENT_ENCODING, "").lower()
    if encoding in ("br", "zstd"):
        raise ApiError(f"A request body may be compressed with gzip or deflate, but not {encoding}.", status=415)
    if (call.http.content_length or 0) > MAX_BODY:
        raise _too_large()
    try:
        data = await call.http.read()
        if encoding in ("gzip", "deflate"):
            data = await call.in_turn(_decompressed, data)
        call.body_bytes = len(data)
        return await call.offload(_decoded, data, route.request)
    except web.HTTPRequestEntityTooLarge:
        raise _too_large() from None
    except msgspec.ValidationError as error:
        raise invalid(error, route.invalid_status) from None
    except zlib.error as error:
        raise ApiError(f"The request body is not valid {encoding}: {error}.", status=route.invalid_status) from None
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise ApiError(f"The request body is not valid JSON: {one_line(error)}.", status=route.invalid_status) from None


def _decompressed(data: bytes) -> bytes:
    data = zlib.decompressobj(GZIP_OR_ZLIB).decompress(data, MAX_BODY + 1)
    if len(data) > MAX_BODY:
        raise _too_large()
    return data


def _decoded(data: bytes, kind: Any) -> Any:
    if has_too_many_values(data):
        raise ApiError(f"The request body has {TOO_MANY}.", status=413)
    return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=kind, strict=False)


def _too_large() -> ApiError:
    return ApiError(f"The request body is larger than {MAX_BODY // 2**20} MiB.", status=413)

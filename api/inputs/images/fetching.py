"""Fetches an image from one of the hosts that --image-host lists."""

import asyncio
import functools
import ssl
from contextlib import aclosing

import httpx2 as httpx

from heddle.api.inputs.images.sources import SourceError
from heddle.core.errors import one_line

MAX_BYTES = 32 * 2**20
MAX_SECONDS = 20  # for one image, with its redirects
MAX_REDIRECTS = 5

_PORTS = {"http": 80, "https": 443}
_HEADERS = {
    "Accept": "image/jpeg, image/png, image/webp, */*;q=0.1",
    "Accept-Encoding": "identity",
    "User-Agent": "heddle",
}


async def fetch(address: str, hosts: list[str]) -> bytes:
    """A bare transport, unlike a client, follows no redirect, keeps no cookie, and reads no proxy or .netrc."""
    try:
        # Parsing a long URL takes tens of milliseconds, and a chat may have a hundred.
        url = _permitted(await asyncio.to_thread(httpx.URL, address.strip()), hosts, "it")
        async with (
            asyncio.timeout(MAX_SECONDS),
            httpx.AsyncHTTPTransport(verify=await asyncio.to_thread(_tls_context)) as transport,
        ):
            for _ in range(MAX_REDIRECTS + 1):
                request = httpx.Request("GET", url, headers=_HEADERS)
                async with aclosing(await transport.handle_async_request(request)) as response:
                    if not response.has_redirect_location:
                        return await _file_of(response)
                    url = _permitted(url.join(response.headers["Location"]), hosts, "its redirect")
    except TimeoutError:
        raise SourceError(f"its URL did not give the file within {MAX_SECONDS} seconds") from None
    except (httpx.InvalidURL, ValueError):
        raise SourceError("its URL is not valid") from None
    except (httpx.HTTPError, OSError) as error:
        raise SourceError(f"its URL cannot be fetched: {one_line(error)[:200]}") from None
    raise SourceError(f"its URL redirects more than {MAX_REDIRECTS} times")


def _permitted(url: httpx.URL, hosts: list[str], subject: str) -> httpx.URL:
    """A host that is listed without a port stands for the scheme's own."""
    if url.scheme not in _PORTS:
        raise SourceError(f"{subject} is not an http or https URL, the only kind that --image-host can allow")
    if url.userinfo:
        raise SourceError(f"{subject} is a URL with a user's name, and the server sends no credentials")
    name = url.netloc.decode()
    spellings = {name} if url.port is not None else {name, f"{name}:{_PORTS[url.scheme]}"}
    if spellings.isdisjoint(host.lower() for host in hosts):
        raise SourceError(
            f"{subject} is a URL of {name!r:.200}, and the server fetches only from the hosts that --image-host "
            "lists. Send the image as data"
        )
    return url


async def _file_of(response: httpx.Response) -> bytes:
    if response.status_code != 200:
        raise SourceError(f"its URL answers with the status {response.status_code}")
    pieces = []
    size = 0
    async for piece in response.aiter_raw():
        size += len(piece)
        if size > MAX_BYTES:
            raise SourceError(f"the file at its URL is larger than {MAX_BYTES // 2**20} MiB")
        pieces.append(piece)
    return b"".join(pieces)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Reading the certificates takes too long for the event loop."""
    return ssl.create_default_context()

"""Connections that idle lock nobody out, and at shutdown every request that has arrived is answered."""

import asyncio
import http.client
import json
import os
import signal
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest
import uvloop
from aiohttp import web

from heddle.api.http import connections as module
from heddle.api.http.connections import Connections
from heddle.api.signals import Signals
from support import fetch

HEAD = b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
QUICK = HEAD % (b"/quick", 0)
HELD = HEAD % (b"/held", 0)
IDLERS = {"silent": b"", "half a line": b"PO", "no body": HEAD % (b"/v1/completions", 100)}


class Site:
    """A small application on a clock that the test moves. A request to /held is answered once it is released."""

    def __init__(self, limit):
        self.now = 0
        self.clients = ExitStack()
        self.arrived = asyncio.Queue()
        self.released = asyncio.Event()
        application = web.Application()
        application.router.add_post("/{path:.*}", self._handle)
        self.connections = Connections(application, limit)

    async def _handle(self, request):
        self.arrived.put_nowait(request)
        await request.read()
        if request.path == "/held":
            await self.released.wait()
        return web.StreamResponse() if request.path == "/stream" else web.Response()

    async def connect(self, data):
        reader, writer = await asyncio.open_connection(*self.address)
        self.clients.callback(writer.close)
        writer.write(data)
        return SimpleNamespace(rest=reader.read, reply=lambda: reader.readuntil(b"\r\n\r\n"), writer=writer)

    async def begin(self, data):
        client = await self.connect(data)
        client.request = await self.arrived.get()
        return client


@pytest.fixture
def play(monkeypatch):
    async def run(scenario, limit):
        site = Site(limit)
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: site.now))
        async with asyncio.timeout(60), site.connections:
            site.address = await site.connections.listen("127.0.0.1", 0)
            with site.clients:
                await scenario(site)

    return lambda scenario, limit=100: uvloop.run(run(scenario, limit))


@pytest.mark.parametrize("idler", IDLERS)
def test_an_idle_connection_makes_room_and_an_older_busy_one_stays(play, idler):
    async def scenario(site):
        busy = await site.begin(HELD)
        idle = await site.connect(IDLERS[idler])
        await (await site.connect(QUICK)).rest()  # by now the idler has been read
        site.now += 1
        other_busy = await site.connect(HELD)
        assert b" 200 " in await (await site.connect(QUICK)).reply()
        site.released.set()
        assert b" 200 " in await busy.reply()
        assert b" 200 " in await other_busy.reply()
        assert await idle.rest() == b""

    play(scenario, limit=3)


def test_a_trickle_is_evicted_before_an_older_upload(play):
    async def scenario(site):
        upload = await site.begin(HEAD % (b"/quick", 20_001))
        site.now += 1
        trickle = await site.begin(HEAD % (b"/quick", 20_001))
        site.now += 1
        for client, size in (upload, 20_000), (trickle, 1):
            client.writer.write(bytes(size))
            while client.request.content.total_bytes < size:
                await asyncio.sleep(0)
        await (await site.connect(QUICK)).reply()
        assert await trickle.rest() == b""
        upload.writer.write(b"!")
        assert b" 200 " in await upload.reply()

    play(scenario, limit=2)


@pytest.mark.parametrize("newcomer_first", [False, True])
def test_an_idle_connection_stays_if_its_request_arrives_with_the_newcomer(play, newcomer_first):
    async def scenario(site):
        kept = await site.begin(QUICK)
        await kept.reply()
        await site.begin(HELD)
        site.now += 1
        # These calls block, so the event loop learns of both at once.
        steps = [
            lambda: os.write(kept.writer.get_extra_info("socket").fileno(), QUICK),
            lambda: site.clients.enter_context(socket.create_connection(site.address)),
        ]
        for step in reversed(steps) if newcomer_first else steps:
            step()
        assert b" 200 " in await kept.reply()
        site.released.set()

    play(scenario, limit=2)


def test_a_reply_of_unknown_length_ends_for_an_http_1_0_client_that_asks_for_keep_alive(play):
    async def scenario(site):
        client = await site.connect(b"POST /stream HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
        assert b" 200 " in await client.rest()

    play(scenario)


def test_when_all_are_busy_a_client_waits_and_gets_the_next_place(play):
    async def scenario(site):
        busy = await site.begin(HELD)
        site.now += 1000
        waiting = await site.connect(QUICK)
        site.released.set()
        assert b"Connection: close" in await busy.reply()
        assert b" 200 " in await waiting.reply()

    play(scenario, limit=1)


def test_a_drain_answers_the_running_the_kept_and_the_backlog_and_refuses_the_rest(play):
    async def scenario(site):
        kept, unused = await site.begin(QUICK), await site.begin(QUICK)
        assert b"close" not in await kept.reply() + await unused.reply()
        running = await site.begin(HELD)
        in_backlog = await site.connect(QUICK)
        drain = asyncio.create_task(site.connections.drain())
        await asyncio.sleep(0)
        kept.writer.write(QUICK)
        for client in kept, in_backlog:
            reply = await client.rest()
            assert b" 200 " in reply and b"Connection: close" in reply
        with pytest.raises(ConnectionRefusedError):
            await site.connect(QUICK)
        site.now += 2
        assert await unused.rest() == b""
        assert not drain.done()
        site.released.set()
        assert b" 200 " in await running.rest()
        await drain

    play(scenario, limit=3)


@pytest.mark.parametrize(
    ("inherited", "sent", "stops"),
    [
        (signal.SIG_DFL, [signal.SIGHUP, signal.SIGHUP], 1),
        (signal.SIG_DFL, [signal.SIGTERM, signal.SIGHUP], 1),
        (signal.SIG_DFL, [signal.SIGHUP, signal.SIGTERM], 2),
        (signal.SIG_IGN, [signal.SIGHUP], 0),
    ],
    ids=["a terminal closes", "systemd", "impatience", "nohup"],
)
def test_sighup_begins_a_drain_and_never_cuts_one_short(inherited, sent, stops):
    async def count_stops():
        signals = Signals()
        delivered = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, delivered.set)
        for number in [*sent, signal.SIGUSR1]:
            signal.raise_signal(number)
        await delivered.wait()
        return [await signals.unless_stopped(asyncio.sleep(0.01, "done")) for _ in range(3)].count(None)

    previous = signal.signal(signal.SIGHUP, inherited)
    try:
        assert asyncio.run(count_stops()) == stops
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_300_idle_connections_under_256_files_stop_no_request_no_restart_and_no_drain(heddle_server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import resource, signal\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
    )
    server = heddle_server("--drain-seconds", "200", env={"PYTHONPATH": str(tmp_path)})
    host, port = server.url.removeprefix("http://").split(":")
    front = psutil.Process(server.process.pid)
    ask = {"prompt": "a", "max_tokens": 1}
    with ExitStack() as idlers:
        for data in list(IDLERS.values()) * 100:
            idlers.enter_context(socket.create_connection((host, port))).sendall(data)
        assert fetch(f"{server.url}/health")[0] == 200
        front.children()[0].kill()
        server.wait_for("Restarting")
        assert fetch(f"{server.url}/v1/completions", ask)[0] == 200

    # A request whose body is still on its way holds the server open.
    late = http.client.HTTPConnection(host, port)
    body = json.dumps(ask).encode()
    late.request("POST", "/v1/completions", headers={"Content-Length": len(body)})
    for process in [*front.children(), front]:
        process.send_signal(signal.SIGHUP)
    server.wait_for("Stopping")
    late.send(body)
    assert late.getresponse().status == 200
    assert server.wait_for_exit() == 0
    assert server.log.count("Restarting") == 1
    assert "Traceback" not in server.log

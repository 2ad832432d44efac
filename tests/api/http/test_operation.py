"""A server's life: clients that leave, a full queue, signals."""

import http.client
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from heddle.core.toy import write_toy
from support import eventually, fetch, is_gone, send

PROBE = Path(__file__).parents[1] / "extensions/probe.py"
ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True}
IDLE = {"running": 0, "waiting": 0, "pages": 0}


@pytest.fixture(scope="module")
def start(heddle_server, tmp_path_factory):
    """Its context is too long for any test to reach the end of."""
    folder = write_toy(tmp_path_factory.mktemp("long"), max_position_embeddings=2**18)
    return lambda *flags: heddle_server("--plugin", PROBE, *flags, model=folder)


@pytest.fixture(scope="module")
def server(start):
    return start("--max-running", "1")


def engine_of(server):
    [engine] = eventually(psutil.Process(server.process.pid).children)
    return engine


def begin(server, body):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def stats_become(server, **expected):
    return eventually(lambda: fetch(f"{server.url}/stats")[1].items() >= expected.items())


def last_event(response):
    return json.loads(response.read().split(b"data: ")[-1])


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_and_its_pages(server, stream):
    running = begin(server, ENDLESS | {"stream": stream})
    stats_become(server, running=1)
    queued = begin(server, ENDLESS | {"stream": stream, "n": 2})
    stats_become(server, waiting=2)
    queued.close()
    stats_become(server, running=1, waiting=0)
    running.close()
    stats_become(server, **IDLE)
    assert "Traceback" not in server.log


def test_a_waiting_stream_gets_comments(server):
    running = begin(server, ENDLESS | {"n": 8})
    stats_become(server, running=1)
    with send(f"{server.url}/v1/completions", ENDLESS | {"stream": True}) as response:
        assert response.readline().startswith(b":")
    assert fetch(f"{server.url}/health")[0] == 200
    running.close()
    stats_become(server, **IDLE)


def test_a_full_queue_is_a_429(server):
    holders = [begin(server, ENDLESS | {"prompt": ["a"] * 8, "n": 128}) for _ in range(4)]
    stats_become(server, waiting=4095)
    status, body = fetch(f"{server.url}/v1/completions", {"prompt": "a"})
    assert (status, body["error"]["code"]) == (429, "overloaded")
    for holder in holders:
        holder.close()
    stats_become(server, **IDLE)


def test_two_live_requests_with_one_id_both_finish(server):
    def ask(_):
        body = ENDLESS | {"max_tokens": 300, "request_id": "same"}
        return fetch(f"{server.url}/v1/completions", body, {"X-Request-Id": "same"})[1]["usage"]["completion_tokens"]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(ask, "ab")) == [300, 300]


def test_an_idle_engine_sleeps(server):
    threads = [Path(f"/proc/{thread.id}/stat") for thread in engine_of(server).threads()]
    assert eventually(lambda: {stat.read_text().rpartition(")")[2].split()[0] for stat in threads} == {"S"})


def test_a_handler_that_raises_is_a_500_whose_cause_is_only_in_the_log(server):
    status, body = fetch(f"{server.url}/fail")
    assert (status, body["error"]["type"]) == (500, "server_error")
    assert "bug" not in body["error"]["message"]
    server.wait_for("a plugin's bug")


def test_sigterm_stops_admitting_lets_requests_finish_and_exits_0(start):
    server = start("--drain-seconds", "200")
    with send(f"{server.url}/v1/completions", ENDLESS | {"stream": True, "max_tokens": 4000}) as response:
        (engine := engine_of(server)).suspend()
        for process in (engine, server.process):  # as systemd does
            process.terminate()
        server.wait_for("Stopping")
        front = psutil.Process(server.process.pid)
        eventually(lambda: all(each.status != psutil.CONN_LISTEN for each in front.net_connections()))
        with pytest.raises(OSError, match="refused"):
            fetch(f"{server.url}/health")
        assert response.read().endswith(b'"finish_reason":"length"}]}\n\ndata: [DONE]\n\n')
    assert server.wait_for_exit() == 0
    assert is_gone(engine)


@pytest.mark.parametrize(("seconds", "signals"), [("0.5", 1), ("1000", 2)])
def test_the_deadline_or_a_second_signal_ends_streams_with_an_error(start, seconds, signals):
    server = start("--drain-seconds", seconds)
    with send(f"{server.url}/v1/completions", ENDLESS | {"stream": True}) as response:
        for _ in range(signals):
            server.process.send_signal(signal.SIGINT)
            server.wait_for("Stopping")
        assert "shutting down" in last_event(response)["error"]["message"]
    assert server.wait_for_exit() == 0


def test_sigterm_while_loading_exits_0(start):
    server = start()
    server.wait_for("Opening")
    assert server.stop() == 0
    assert "Traceback" not in server.log


@pytest.mark.parametrize("moment", ["Opening", "Loading weights", "Serving"])
def test_no_rank_outlives_a_killed_front_even_if_it_is_stopped(start, moment):
    server = start("--ranks", "2")
    server.wait_for(moment)
    ranks = psutil.Process(server.process.pid).children()
    assert len(ranks) == 2
    ranks[0].suspend()
    server.process.kill()
    assert eventually(lambda: all(map(is_gone, ranks)))


def test_health_is_503_while_the_model_loads(start):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = start("--port", str(port))
    server.wait_for("Opening")
    assert fetch(f"http://127.0.0.1:{port}/health")[0] == 503
    assert fetch(f"{server.url}/health") == (200, {"status": "ok"})
    assert send(f"{server.url}/health", method="HEAD").status == 200

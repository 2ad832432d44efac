"""A replica stops behind nginx, which has to be installed."""

import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import eventually, send

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log error.log; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream replicas {{ server {first}; server {second}; {upstream} }}
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://replicas; {location} }} }}
}}
"""
DEFAULTS = dict(upstream="", location="")
KEEPALIVE = dict(upstream="keepalive 16;", location='proxy_http_version 1.1; proxy_set_header Connection "";')
FLAGS = "--allowed-host", "replicas", "--threads", "1"


@pytest.fixture(scope="module")
def survivor(heddle_server):
    return heddle_server(*FLAGS)


@pytest.mark.full
@pytest.mark.parametrize("directives", [DEFAULTS, KEEPALIVE], ids=["defaults", "keepalive"])
def test_no_request_fails_when_one_of_two_replicas_gets_sigterm(heddle_server, survivor, tmp_path, directives):
    nginx = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
    assert nginx, "Install nginx."
    leaver = heddle_server(*FLAGS)
    first, second = (server.url.removeprefix("http://") for server in (leaver, survivor))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "conf").write_text(NGINX.format(first=first, second=second, port=port, **directives))
    outcomes = []
    done = threading.Event()

    def keep_asking(client):
        body = {"prompt": "a", "max_tokens": 4**client % 1000, "ignore_eos": True, "stream": client % 2 == 0}
        while not done.is_set():
            with send(f"http://127.0.0.1:{port}/v1/completions", body) as response:
                outcomes.append((response.status, b'"finish_reason":"length"' in response.read()))

    with (
        subprocess.Popen([nginx, "-p", tmp_path, "-c", "conf", "-e", "stderr"]) as proxy,
        ThreadPoolExecutor(12) as pool,
    ):
        try:
            eventually((tmp_path / "nginx.pid").exists)
            clients = pool.map(keep_asking, range(12))
            eventually(lambda: len(outcomes) > 200)
            assert leaver.stop() == 0
            goal = len(outcomes) + 50
            eventually(lambda: len(outcomes) > goal)
            done.set()
            list(clients)
        finally:
            done.set()
            proxy.terminate()
    assert set(outcomes) == {(200, True)}
    assert "/v1/completions" in leaver.log

"""One model's engine dies beside another's."""

import shutil

import psutil
import pytest

from heddle.api.engine.engine import _public_name
from support import eventually, fetch

ASK = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def extra_folder(heddle_toy, tmp_path_factory):
    return shutil.copytree(heddle_toy, tmp_path_factory.mktemp("extra"), dirs_exist_ok=True)


@pytest.fixture(scope="module")
def server(heddle_server, extra_folder):
    return heddle_server("--extra-model", f"second={extra_folder}")


def workers_of(server):
    assert server.url
    children = psutil.Process(server.process.pid).children()
    workers = [child for child in children if "heddle.scheduler.worker" in child.cmdline()]
    return sorted(workers, key=lambda worker: (worker.create_time(), worker.pid))  # process ids wrap around


def status_of(server, model):
    return fetch(f"{server.url}/v1/completions", ASK | {"model": model})[0]


def not_ready(server):
    status, body = fetch(f"{server.url}/health")
    assert status == 200
    return body.get("not_ready", [])


def test_an_extra_model_that_restarts_is_named_and_leaves_the_server_ready(server):
    workers_of(server)[1].kill()
    server.wait_for("second: The engine ended with SIGKILL")
    assert eventually(lambda: not_ready(server)) == ["second"]
    assert (status_of(server, "toy"), status_of(server, "second")) == (200, 200)
    assert not_ready(server) == []


def test_an_extra_model_that_is_given_up_is_named_and_the_server_goes_on(server, extra_folder):
    (extra_folder / "model.safetensors").touch()
    workers_of(server)[1].kill()
    server.wait_for(r"second is given up.*model\.safetensors has changed")
    assert not_ready(server) == ["second"]
    assert (status_of(server, "toy"), status_of(server, "second")) == (200, 503)
    assert server.stop() == 0
    assert "Traceback" not in server.log


def test_health_tells_no_path():
    names = ["org/embedder", "/srv/customer/embedder", "../customer/embedder/", "models/customer/embedder"]
    assert [_public_name(name) for name in names] == ["org/embedder", "embedder", "embedder", "embedder"]

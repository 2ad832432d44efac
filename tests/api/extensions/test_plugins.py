"""The plugin platform, through plugins in single files."""

import signal
import subprocess
import sys
from importlib.metadata import version

import pytest

from support import fetch, refusal

HEAD = """
import asyncio, contextlib, threading, click, msgspec
from aiohttp import web
from heddle.api.plugin import *
"""
EVERYTHING = """
class Settings(msgspec.Struct):
    banned_word: str = "none"

class Greeting(msgspec.Struct):
    caller: str

@hookimpl
def settings(): return Settings

@hookimpl
def routes():
    async def greet(call): return Greeting(call.caller)
    async def away(call): raise web.HTTPFound("/open")
    return [
        Route("GET", "/away", away, public=True),
        Route("GET", "/guarded", greet, reply=Greeting),
        Route("GET", "/open", greet, public=True),
    ]

@hookimpl
async def authenticate(request):
    await asyncio.sleep(0)
    return request.headers.get("X-User") and {"ann": "team"}[request.headers["X-User"]]

@hookimpl
async def admit(job, settings=None):
    if job.prompts == [settings.banned_word]:
        raise ApiError("Not that", status=429, headers={"Retry-After": "1"})
    if job.prompts == ["bug"]:
        raise KeyError
    return msgspec.structs.replace(job, options=Options(max_tokens=2, ignore_eos=True))

@hookimpl
async def finished(record):
    print(f"finished {record.route} {record.status}", flush=True)  # in one write, since the request log writes too
    raise RuntimeError("a sink's bug")

@hookimpl
@contextlib.asynccontextmanager
async def lifespan(settings):
    print("began with", settings.banned_word, flush=True)
    yield
    print("ended", flush=True)

@hookimpl
def commands(): return [click.Command("hello", callback=lambda: print("Hello"))]
"""
ANN = {"X-User": "ann"}


def write(folder, text, name="mine"):
    (file := folder / f"{name}.py").write_text(HEAD + text)
    return file


def heddle(*arguments):
    return subprocess.check_output([sys.executable, "-m", "heddle.api", *arguments], text=True)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("plugin"), EVERYTHING)


@pytest.fixture(scope="module")
def server(heddle_server, file):
    return heddle_server("--plugin", file, "--banned-word", "cats", "--api-key", "k", "--disable-plugin", "vllm-demo")


def test_a_plugins_route_is_guarded_unless_public_and_shows_in_the_schema(server):
    assert [fetch(server.url + path)[0] for path in ("/guarded", "/open", "/away")] == [401, 200, 200]
    assert fetch(f"{server.url}/guarded", headers=ANN) == (200, {"caller": "team"})
    _, schema = fetch(f"{server.url}/v1/schema", headers={"x-api-key": "k"})
    assert schema["components"]["schemas"]["Greeting"]["required"] == ["caller"]


def test_an_auth_hook_that_raises_denies(server):
    assert fetch(f"{server.url}/guarded", headers={"X-User": "unknown"})[0] == 401
    server.wait_for("mine failed to authenticate")


def test_admit_may_change_or_refuse_a_job_in_any_dialect(server):
    assert fetch(f"{server.url}/v1/completions", {"prompt": "a"}, ANN)[1]["usage"]["completion_tokens"] == 2
    assert fetch(f"{server.url}/embedding", {"prompt": "cats"}, ANN) == (429, {"detail": "Not that"})
    assert fetch(f"{server.url}/v1/completions", {"prompt": "bug"}, ANN)[0] == 500


def test_a_disabled_plugins_routes_are_gone(server):
    assert fetch(f"{server.url}/generate", {"prompt": "a"}, ANN)[0] == 404


def test_a_log_hook_that_raises_costs_nothing_and_lifespan_ends_after_the_last_record(server):
    assert fetch(f"{server.url}/v1/models/toy", headers=ANN)[0] == 200
    assert server.stop() == 0
    marks = ["began with cats", "Serving", "finished GET /v1/models/{name} 200", "ended"]
    assert sorted(marks, key=server.log.index) == marks
    assert "mine failed on a record (RuntimeError: a sink's bug" in server.log


def test_a_plugin_may_add_a_command_and_the_listing_tells_what_each_adds(file):
    assert heddle("--plugin", file, "hello") == "Hello\n"
    listing = heddle("plugins", "--plugin", file, "--disable-plugin", "openai")
    assert f"openai (heddle {version('heddle')}): disabled\n" in listing
    assert "  templates: chatml, llama-2, llama-3, vicuna\n" in listing
    assert (
        f"mine ({file})\n  routes:    GET /away (public), GET /guarded, GET /open (public)\n  commands:  hello\n"
        in listing
    )
    assert "--banned-word" in heddle("serve", "--plugin", file, "--help")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("import absent", "mine failed to load (ModuleNotFoundError: No module named 'absent' at "),
        ("def (", "mine failed to load (SyntaxError"),
        ("def routes(): pass", "no function marked with @hookimpl"),
        ("@hookimpl\ndef route(): pass", "unknown hook 'route'"),
        ("@hookimpl\ndef routes(app): pass", "mine failed to load"),
        ("@hookimpl\ndef routes(): return 1 / 0", "mine failed to give its routes (ZeroDivisionError"),
        ("@hookimpl\ndef lifespan(): return 1 / 0", "mine failed to start"),
        (
            "@hookimpl\ndef routes(): return [Route('POST', '/chat', print)]",
            "llama2-flask and mine claim the route POST /chat",
        ),
        ("@hookimpl\ndef routes(): return [Route('*', '/api', print)]", "vllm-demo and mine claim the route POST /api"),
        ("@hookimpl\ndef routes(): return [Route('get', '/v1/models/{id}', print)]", "openai and mine claim the route"),
        (
            "@hookimpl\ndef templates(): return {'vicuna': Template('a')}",
            "templates and mine claim the template vicuna",
        ),
        (
            "@hookimpl\ndef settings(): return msgspec.defstruct('S', [('port', int)])",
            "heddle and mine claim the setting",
        ),
        ("@hookimpl\ndef settings(): return msgspec.defstruct('S', [('size', int)])", "mine needs --size"),
    ],
)
def test_a_broken_or_clashing_plugin_stops_the_start_and_is_named(heddle_server, tmp_path, text, cause):
    assert cause in refusal(heddle_server("--plugin", write(tmp_path, text)))


def test_a_signal_ends_a_start_that_a_plugin_holds_up(heddle_server, tmp_path):
    text = "@hookimpl\ndef lifespan(): print('holding', flush=True); threading.Event().wait()"
    server = heddle_server("--plugin", write(tmp_path, text))
    server.wait_for("holding")
    assert server.stop() == -signal.SIGTERM


def test_a_plugin_that_cannot_be_imported_can_be_disabled(tmp_path):
    assert "disabled" in heddle("plugins", "--plugin", write(tmp_path, "import absent"), "--disable-plugin", "mine")

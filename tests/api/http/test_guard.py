import pytest

from support import fetch


@pytest.fixture(scope="module")
def server(heddle_server):
    return heddle_server("--allowed-host", "LLM.example.org")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000", "Origin": "http://localhost:3000"}, 200),
        ({"Host": "llm.example.org", "Origin": "https://llm.example.org"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example", "Origin": "http://127.0.0.1.other.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_foreign_host_or_origin_is_refused(server, headers, status):
    assert fetch(f"{server.url}/v1/completions", {"prompt": "a"}, headers)[0] == status


def test_it_listens_on_loopback_and_logs_no_text(server):
    fetch(f"{server.url}/v1/completions", {"prompt": "a private matter", "echo": True})
    assert server.url.startswith("http://127.0.0.1:")
    server.stop()
    assert "private" not in server.log

"""Images by URL. Every address is that of a server which the test runs on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fronts import Front
from seeing import file_of, noise

from heddle.api.inputs.images import fetching
from heddle.api.plugin import ImagePart

FILE = file_of(noise(30, 30))
PLACE = "messages[0].content[0]"


class Handler(BaseHTTPRequestHandler):
    """/to/URL redirects to the URL."""

    def do_GET(self):
        self.server.requests.append(self.headers)
        if self.path == "/slow":
            self.rfile.read(1)  # until the client leaves
            return
        target = self.path if self.path == "/loop" else self.path.partition("/to/")[2]
        self.send_response(302 if target else 200 if self.path == "/cat" else 404)
        self.send_header("Location", target)
        self.send_header("Set-Cookie", "session=1")
        self.end_headers()
        self.wfile.write(b"" if target else FILE)

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests = []
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


@pytest.fixture(scope="module")
def sites():
    with Site() as listed, Site() as other:
        yield listed, other
        listed.shutdown()
        other.shutdown()


@pytest.fixture
def listed(sites):
    sites[0].requests.clear()
    return sites[0]


@pytest.fixture
def other(sites):
    yield sites[1]
    assert not sites[1].requests


@pytest.fixture(scope="module")
def front(idefics3, sites):
    return Front(idefics3[0], image_host=[sites[0].host])


def problem_with(front, url):
    error = front.refusal([ImagePart(url, PLACE)])
    assert error.param == PLACE
    return error.message


def test_no_host_is_listed_by_default_and_a_name_stands_for_no_other_port(idefics3, other):
    for settings in {}, {"image_host": ["127.0.0.1"]}:
        assert "--image-host" in problem_with(Front(idefics3[0], **settings), f"{other.url}/cat")


def test_a_listed_host_is_asked_directly_and_without_cookies_or_credentials(
    front, listed, other, monkeypatch, tmp_path
):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login ann password secret")
    variables = dict(NETRC=str(tmp_path / "netrc"), no_proxy="", NO_PROXY="")
    for name, value in (variables | dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], other.url)).items():
        monkeypatch.setenv(name, value)
    [image] = front.prompt([ImagePart(f"{listed.url}/to/{listed.url}/to//cat")]).images
    assert image.file.data == FILE
    assert [set(headers) for headers in listed.requests] == [{"Host", "Accept", "Accept-Encoding", "User-Agent"}] * 3


def test_the_list_holds_through_redirects(front, listed, other, tmp_path):
    (tmp_path / "cat.png").write_bytes(FILE)
    for start in "", f"{listed.url}/to/", f"{listed.url}/to//to/":
        assert "--image-host lists" in problem_with(front, f"{start}{other.url}/cat")
        assert "no credentials" in problem_with(front, f"{start}http://{listed.host}@{other.host}/cat")
        assert "no credentials" in problem_with(front, f"{start}http://ann:secret@{listed.host}/cat")
        assert "not an http or https URL" in problem_with(front, f"{start}file://{tmp_path}/cat.png")
        assert "not an http or https URL" in problem_with(front, f"{start}ftp://{listed.host}/cat")
        assert "not valid" in problem_with(front, f"{start}http://127.0.0.1:port/cat")
    assert "--image-host lists" in problem_with(front, f"{listed.url}/to///{other.host}/cat")


def test_a_fetch_has_limits(front, listed, monkeypatch):
    assert "more than 5 times" in problem_with(front, f"{listed.url}/loop")
    assert len(listed.requests) == 6
    assert "status 404" in problem_with(front, f"{listed.url}/dog")
    assert "cannot be fetched" in problem_with(front, f"https://{listed.host}/cat")
    monkeypatch.setattr(fetching, "MAX_BYTES", len(FILE) - 1)
    assert "is larger than" in problem_with(front, f"{listed.url}/cat")
    monkeypatch.setattr(fetching, "MAX_SECONDS", 0.1)
    assert "within 0.1 seconds" in problem_with(front, f"{listed.url}/slow")


def test_a_tools_url_that_is_not_fetched_becomes_a_note(front, listed, other):
    urls = f"{other.url}/cat", f"{listed.url}/cat", f"{listed.url}/dog"
    prompt = front.prompt([ImagePart(url, is_result=True) for url in urls])
    assert [image.file.data for image in prompt.images] == [FILE]
    assert front.tokenizer.spell(prompt.tokens).count("[An image omitted: its URL was not fetched.]") == 2


def test_no_url_of_a_request_is_parsed_on_the_event_loop(front, other, monkeypatch):
    threads = []
    parse = fetching.httpx.URL
    monkeypatch.setattr(fetching.httpx, "URL", lambda url: threads.append(threading.current_thread()) or parse(url))
    assert "--image-host lists" in problem_with(front, f"{other.url}/cat")
    assert threads and threading.current_thread() not in threads

"""Large, compressed and long: bodies on their way in, and replies on their way out."""

import gzip
import json
import zlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heddle.api.http.encoding import json_pieces
from heddle.api.inputs import json_values
from heddle.api.plugin import lazily, to_json
from support import fetch, random_tokens, send

TEXT = st.text('\\",:[{a\u2028', max_size=6)
VALUES = st.recursive(
    st.integers() | TEXT, lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXT, inner, min_size=1)
)
PROMPT = json.dumps({"prompt": "abc", "max_tokens": 1}).encode()


@pytest.fixture(scope="module")
def server(heddle_server):
    return heddle_server()


@pytest.fixture
def url(server):
    return f"{server.url}/v1/completions"


def counted(value):
    if isinstance(value, dict):
        return json_values.HEAVY * (1 + len(value)) + sum(map(counted, value.values()))
    return json_values.HEAVY + sum(map(counted, value)) if isinstance(value, list) else 1


@given(value=VALUES, scan_bytes=st.integers(1, 9))
def test_values_are_counted_whatever_the_strings_hold_and_wherever_the_scan_pauses(value, scan_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "SCAN_BYTES", scan_bytes)
        assert json_values.count_values(json.dumps(value).encode()) == counted(value)


def test_a_body_of_too_many_values_is_refused_but_their_punctuation_in_a_text_is_not(url):
    status, reply = fetch(url, {"prompt": "a", "metadata": [[]] * 2**18})
    assert (status, "1,048,576 JSON values" in reply["error"]["message"]) == (413, True)
    assert fetch(url, {"prompt": "a", "max_tokens": 1, "user": '[],"' * 2**20})[0] == 200


@pytest.mark.parametrize(
    ("unit", "ending", "mebibytes", "status"),
    [
        (b"AAAA", b"", 47, 200),
        (b"A" * 76 + rb"\n\/\u002B", b"", 17, 200),
        (b"Some prose. ", b"", 17, 413),
        (b"AAAA", "🙂".encode(), 17, 413),
        (b"AAAA", rb"\ud83d\ude42", 17, 413),
        (b"AAAA", rb"\"\u20ac", 17, 413),
    ],
    ids=["base64", "with escapes", "prose", "an emoji", "an escaped emoji", "after a quote"],
)
def test_only_base64_may_take_a_body_beyond_16_mib(url, unit, ending, mebibytes, status):
    text = b'"data:image/png;base64,' + unit * (mebibytes * 2**18 // len(unit)) + ending + b'"'
    assert fetch(url, PROMPT[:-1] + b', "metadata": [' + b", ".join([text] * 4) + b"]}")[0] == status


@pytest.mark.parametrize(
    ("encoding", "data", "status"),
    [
        ("gzip", gzip.compress(PROMPT), 200),
        ("Deflate", zlib.compress(PROMPT), 200),
        ("identity", PROMPT, 200),
        ("gzip", PROMPT, 400),
        ("gzip", gzip.compress(PROMPT + b" " * 2**24), 413),
        ("gzip", gzip.compress(PROMPT[:-1] + b', "user": "' + b"A" * 48 * 2**20 + b'"}', 1), 413),
        ("zstd", PROMPT, 415),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_compressed_body_is_read_within_the_limit(url, encoding, data, status):
    assert fetch(url, data, {"Content-Encoding": encoding})[0] == status


@given(st.lists(st.lists(TEXT, max_size=40), max_size=40))
def test_lazy_lists_are_written_as_lists_are(rows):
    lazy = {"rows": lazily(lambda row: {"\0": lazily(str.upper, row)}, rows), "end": "\0"}
    assert json.loads(to_json(lazy)) == {"rows": [{"\0": [*map(str.upper, row)]} for row in rows], "end": "\0"}
    assert "\u2028".encode() not in to_json(lazy)


def test_a_lazy_list_is_built_only_as_far_as_it_is_read():
    built = []
    pieces = json_pieces(lazily(built.append, range(10**9)))
    while len(built) < 100:
        next(pieces)
    assert len(built) < 200


def test_a_long_reply_comes_in_chunks_and_equals_its_choices_asked_alone(url):
    request = {"prompt": random_tokens(300), "echo": True, "logprobs": 20, "max_tokens": 2, "temperature": 0}
    [alone] = fetch(url, request)[1]["choices"]
    response = send(url, request | {"n": 20})
    assert response.headers["Transfer-Encoding"] == "chunked"
    assert json.load(response)["choices"] == [alone | {"index": index} for index in range(20)]
    events = send(url, request | {"stream": True}).read().split(b"\n\n")[:-2]
    chunks = [msgspec.json.decode(event.removeprefix(b"data: "))["choices"][0] for event in events]
    streamed = [top for chunk in chunks for top in chunk["logprobs"]["top_logprobs"]]
    assert streamed == alone["logprobs"]["top_logprobs"]


def test_a_refused_body_is_not_decompressed(server):
    bomb = gzip.compress(b" " * 2**26)
    with send(f"{server.url}/nowhere", bomb, {"Content-Encoding": "gzip"}) as response:
        record = json.loads(server.wait_for(rf'{{"id":"{response.headers["X-Request-Id"]}".*\n')[0])
    assert (record["status"], record["body_bytes"] <= len(bomb)) == (404, True)

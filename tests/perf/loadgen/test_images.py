"""The `images` workload, against a mock and against a model that sees."""

import base64
import io
import json

import pytest
from PIL import Image
from seeing import toy_idefics3

from heddle.perf.loadgen.dialects import DIALECTS


def picture_in(message):
    image, question = message["content"]
    assert question["text"].endswith("?")
    kind, data = image["image_url"]["url"].split(",")
    picture = Image.open(io.BytesIO(base64.b64decode(data, validate=True)))
    assert kind == f"data:{picture.get_format_mimetype()};base64"
    return picture


def test_each_request_has_a_new_picture_and_a_seed_repeats_them(bench, mock):
    def pictures(seed):
        results = bench.json(mock.url, "-w", "images", "--image-size=64x48,30x90", "--clients=1,2", "--seed", seed)
        assert [(r["sizes"], r["requests"]) for r in results] == [
            ("64x48", 4),
            ("64x48", 8),
            ("30x90", 4),
            ("30x90", 8),
        ]
        found = [picture_in(body["messages"][0]) for body in mock.seen()]
        assert [picture.size for picture in found] == [(64, 48)] * 12 + [(30, 90)] * 12
        return {picture.tobytes() for picture in found}

    first = pictures(1)
    assert len(first | pictures(2)) == 48
    assert pictures(1) == first


def test_later_turns_resend_the_picture_and_the_results_open_again(bench, mock, tmp_path):
    bench(mock.url, "-w", "images", "--requests=1", "--turns=2", "--output", tmp_path / "run.json")
    [first], [again, _, follow_up] = (body["messages"] for body in mock.seen())
    assert picture_in(first).size == (1024, 768)
    assert again == first
    assert isinstance(follow_up["content"], str)
    assert json.loads((tmp_path / "run.json").read_text())["format"] == 1
    bench("report", tmp_path / "run.json")
    assert "images (2 turns)" in (tmp_path / "run.html").read_text()


def test_a_server_that_ignores_images_is_a_clear_error(bench, mock):
    assert "it ignores images" in bench(mock.url, "-w", "images", "--extra", {"mock": {"blind": True}}, status=1).stderr


@pytest.fixture(scope="module")
def seeing(heddle_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    _, processor = toy_idefics3(folder)
    return heddle_server(model=folder), processor


@pytest.mark.parametrize("dialect", [name for name, dialect in DIALECTS.items() if dialect.takes_images])
def test_each_dialect_carries_the_picture_to_a_model_that_sees(bench, seeing, dialect):
    server, processor = seeing
    seed = list(DIALECTS).index(dialect)
    flags = "--requests=1", "--prompt-tokens=1", "--new-tokens=3", "--dialect", dialect, "--seed", seed
    [result] = bench.json(server.url, "-w", "images", *flags)
    assert (result["status"], result["new_tokens"]) == ("ok", 3)
    image_tokens = len(processor(text="<image>", images=[Image.new("RGB", (1024, 768))]).input_ids[0])
    assert image_tokens < result["prompt_tokens"] < 2 * image_tokens

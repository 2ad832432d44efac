"""The text of answers, from a model that recites a known line with a SentencePiece tokenizer."""

import json

import openai
import pytest
from transformers import AutoTokenizer

from support import fetch, send, write_pieces_tokenizer, write_reciter

LINE = " value of 🙂 list\u2028 and string"
START = "the"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """After the line come a second end token, a word, and the tokenizer's own end token."""
    folder = tmp_path_factory.mktemp("reciter")
    tokenizer = write_pieces_tokenizer(folder)
    ids = tokenizer.convert_tokens_to_ids
    tokens = [
        ids("]"),
        *tokenizer.encode(START + LINE, add_special_tokens=False),
        ids("<unk>"),
        ids("▁is"),
        ids("</s>"),
    ]
    write_reciter(folder, tokens, len(tokenizer) + 7)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [ids("</s>"), ids("<unk>")]}))
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def server(heddle_server, folder):
    return heddle_server("--served-model-name", "reciter", model=folder)


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def complete(client):
    def complete(prompt=START, max_tokens=60, **extra):
        """The unstreamed reply, once the stream has been seen to agree with it."""
        request = dict(model="reciter", prompt=prompt, max_tokens=max_tokens, extra_body={"seed": 1} | extra)
        whole = client.completions.create(**request)
        *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
        [choice] = whole.choices
        pieces = [chunk.choices[0] for chunk in chunks]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
        assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
        for name, values in choice.logprobs or ():
            assert [value for piece in pieces for value in getattr(piece.logprobs, name)] == values
        return choice, whole.usage

    return complete


def test_the_first_space_survives_and_a_split_character_is_whole(complete, tokenizer):
    choice, usage = complete()
    assert (choice.text, choice.finish_reason) == (LINE, "stop")
    assert (usage.prompt_tokens, usage.total_tokens) == (2, len(tokenizer.encode(START + LINE)) + 1)


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("lue o", " va"),
        ("🙂", " value of "),
        (["value of 🙂", "e o"], " valu"),
        (["string!", "of the"], LINE),
        ([""], LINE),
        (" ", ""),
    ],
)
def test_a_stop_string_is_never_sent_and_held_text_is_flushed(complete, stop, text):
    choice, _ = complete(stop=stop, logprobs=0)
    assert (choice.text, choice.finish_reason) == (text, "stop")
    assert all(offset < len(text) for offset in choice.logprobs.text_offset)


def test_usage_counts_up_to_the_stop_string(complete, tokenizer):
    assert complete(stop="e o")[1].total_tokens == len(tokenizer.encode("the value of"))


def test_held_text_is_flushed_at_the_length_limit(complete, tokenizer):
    choice, _ = complete(max_tokens=len(tokenizer.tokenize("value of")), stop="of it")
    assert (choice.text, choice.finish_reason) == (" value of", "length")


def test_each_end_token_ends_the_answer_and_ignore_eos_ignores_all(complete):
    assert complete(" is")[0].text == ""
    choice, usage = complete(ignore_eos=True, skip_special_tokens=False)
    assert choice.text.startswith(f"{LINE}<unk> is</s>")
    assert (choice.finish_reason, usage.completion_tokens) == ("length", 60)
    assert complete(ignore_eos=True)[0].text.startswith(f"{LINE} is")


def test_a_stop_token_ends_the_answer_without_its_text(complete, tokenizer):
    choice, _ = complete(stop_token_ids=[tokenizer.convert_tokens_to_ids("▁of")], ignore_eos=True)
    assert (choice.text, choice.finish_reason) == (" value", "stop")


def test_nothing_stops_an_answer_before_min_tokens(complete):
    choice, usage = complete(min_tokens=40, stop="value")
    assert choice.text.startswith(LINE)
    assert usage.completion_tokens >= 40


def test_echo_gives_the_prompt_as_text_or_as_ids(complete, tokenizer):
    for prompt in (START, tokenizer.encode(START)):
        choice, _ = complete(prompt, echo=True, logprobs=1)
        assert choice.text == START + LINE
        assert choice.logprobs.tokens[:2] == ["<s>", " the"]
        assert choice.logprobs.text_offset[:3] == [0, 0, 3]


def test_a_chats_logprobs_carry_each_tokens_own_bytes(client):
    reply = client.chat.completions.create(
        model="reciter", messages=[{"role": "user", "content": "Hi"}], logprobs=True, top_logprobs=2
    )
    [choice] = reply.choices
    assert choice.message.content == f" {START}{LINE}"
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content) == choice.message.content.encode()
    assert [0xF0] in [token.bytes for token in choice.logprobs.content]
    assert all(token.top_logprobs[0].bytes == token.bytes for token in choice.logprobs.content)


@pytest.mark.parametrize("stream", [False, True])
def test_line_separators_are_escaped_on_the_wire(server, stream):
    with send(f"{server.url}/v1/completions", {"prompt": START, "max_tokens": 60, "stream": stream}) as response:
        wire = response.read().decode()
    assert "\\u2028" in wire
    assert "\u2028" not in wire


def test_a_template_that_raises_is_a_400_before_any_stream(server):
    messages = [{"role": "user", "content": "Now!"}]
    status, body = fetch(f"{server.url}/v1/chat/completions", {"messages": messages, "stream": True})
    assert status == 400
    assert "Say please" in body["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"chat_template_kwargs": {"greeting": "Good day"}}, {"greeting": "Good day"}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
    ],
)
def test_a_chats_prompt_is_the_one_that_transformers_renders(server, tokenizer, fields, options):
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "the value"}]
    _, body = fetch(f"{server.url}/v1/chat/completions", {"messages": messages, "max_tokens": 1} | fields)
    assert body["usage"]["prompt_tokens"] == len(tokenizer.apply_chat_template(messages, **options)["input_ids"])
    if "continue_final_message" in fields:
        assert body["choices"][0]["message"]["content"] == " of"

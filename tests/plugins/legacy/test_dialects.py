"""The contracts of the four servers that Heddle stands in for. `/v1` with the same values gives the expected text."""

import json
import subprocess

import openai
import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from support import fetch, send

KEY = {"Authorization": "Bearer secret"}
USER = [{"role": "user", "content": "Hi"}]
SYSTEM = [{"role": "system", "content": "You are a helpful assistant"}]


@pytest.fixture(scope="module")
def server(heddle_server):
    return heddle_server("--max-context", "600", env={"LLAMA_SECRET": "secret"})


@pytest.fixture(scope="module")
def post(server):
    return lambda path, **body: fetch(server.url + path, body, KEY)


def completed(post, **fields):
    return [choice["text"] for choice in post("/v1/completions", **fields)[1]["choices"]]


def chatted(post, **fields):
    return post("/v1/chat/completions", **fields)[1]["choices"][0]["message"]


@pytest.mark.parametrize("path", ["/chat", "/chat/completions"])
def test_flask_chat_has_its_own_defaults_and_takes_any_model_name(post, path):
    _, body = post(path, model="gpt-3.5-turbo", messages=USER, seed=1, ignore_eos=True)
    expected = chatted(
        post, messages=SYSTEM + USER, seed=1, ignore_eos=True, temperature=0.6, top_p=0.9, max_tokens=384
    )
    assert (body["object"], body["choices"][0]["message"]) == ("chat.completion", expected)
    assert (body["usage"]["completion_tokens"], body["choices"][0]["finish_reason"]) == (384, "length")
    own = dict(messages=[{"role": "system", "content": "Be brief"}, *USER], temperature=0, max_tokens=9)
    assert post(path, **own)[1]["choices"][0]["message"] == chatted(post, **own)


@pytest.mark.parametrize(
    ("messages", "code"),
    [
        *((bad, "invalid_message_list") for bad in ("Hi", None, {}, [])),
        *(([bad], "invalid_message") for bad in ({"role": "user"}, {"content": "Hi"}, "Hi")),
    ],
)
def test_flask_errors_have_its_codes(post, messages, code):
    status, body = post("/chat", messages=messages)
    assert (status, body["error"]["code"], set(body["error"])) == (400, code, {"message", "code"})


OLD_CLIENT = """
import json, sys, openai
openai.api_base, openai.api_key = sys.argv[1], "secret"
request = dict(model=sys.argv[2], messages=[{"role": "user", "content": "Hi"}], temperature=0, max_tokens=20)
whole = openai.ChatCompletion.create(**request)["choices"][0]["message"]["content"]
deltas = [chunk["choices"][0]["delta"] for chunk in openai.ChatCompletion.create(**request, stream=True)]
try:
    openai.ChatCompletion.create(**request, api_key="wrong")
except openai.error.AuthenticationError as error:
    print(json.dumps([whole, deltas, str(error)]))
"""


@pytest.mark.parametrize(("base", "model"), [("", "gpt-3.5-turbo"), ("/v1", "toy")])
def test_openai_0_28_and_todays_both_chat_stream_and_understand_a_401(server, environment, base, model):
    python = environment("openai-0.28", "openai==0.28.1") / "python"
    whole, deltas, denial = json.loads(subprocess.check_output([python, "-c", OLD_CLIENT, server.url + base, model]))
    assert "".join(delta.get("content", "") for delta in deltas) == whole != ""
    assert denial == "Unauthorized"
    if not base:
        assert {(delta["role"], type(delta["content"])) for delta in deltas} == {("assistant", str)}

    request = dict(model=model, messages=USER, temperature=0, max_tokens=20, stream=True)
    chunks = openai.OpenAI(base_url=server.url + base, api_key="secret").chat.completions.create(**request)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
    with pytest.raises(openai.AuthenticationError, match="Unauthorized"):
        openai.OpenAI(base_url=server.url + base, api_key="wrong").chat.completions.create(**request)


def test_best_of_keeps_the_choices_with_the_best_logprob_per_token(post):
    fields = dict(prompt=["a", "b"], seed=3, ignore_eos=True)
    tried = post("/v1/completions", **fields, n=5, logprobs=0)[1]["choices"]
    ranked = sorted(tried, key=lambda choice: (choice["index"] // 5, -sum(choice["logprobs"]["token_logprobs"])))
    _, body = post("/v1/completions", **fields, n=2, best_of=5)
    assert [choice["text"] for choice in body["choices"]] == [ranked[place]["text"] for place in (0, 1, 5, 6)]
    assert [(choice["index"], choice["logprobs"]) for choice in body["choices"]] == [(i, None) for i in range(4)]
    assert body["usage"]["completion_tokens"] == 160
    for path in ("/v1/completions", "/generate"):
        assert post(path, prompt="a", best_of=2, stream=True)[0] == post(path, prompt="a", n=3, best_of=2)[0] == 400


def test_without_a_generation_prompt_the_reply_goes_on_in_the_last_role(post):
    fields = dict(messages=USER, add_generation_prompt=False, chat_template="None", temperature=0, max_tokens=5)
    [text] = completed(post, prompt="<|im_start|>user\nHi<|im_end|>\n", temperature=0, max_tokens=5)
    assert chatted(post, **fields) == {"role": "user", "content": text, "refusal": None}
    assert chatted(post, **fields, echo=True)["content"] == f"Hi{text}"


def test_prompt_answers_with_the_new_text_up_to_the_stop(post):
    [text] = completed(post, prompt="Hi", temperature=0, max_tokens=40)
    assert post("/prompt", prompt="Hi", temperature=0, max_new_tokens=40, stop=None) == (200, {"response": text})
    cut = post("/prompt", prompt="Hi", temperature=0, max_new_tokens=40, stop=[text[6:9]])[1]["response"]
    assert cut == text[: text.index(text[6:9])]


@pytest.mark.parametrize(
    ("body", "place"),
    [
        ({"temperature": 0, "max_new_tokens": 1}, ["body", "prompt"]),
        ({"prompt": "a", "temperature": "hot", "max_new_tokens": 1}, ["body", "temperature"]),
        (b"{", ["body"]),
    ],
)
def test_a_bad_body_for_prompt_is_a_422_with_a_list(server, body, place):
    status, reply = fetch(f"{server.url}/prompt", body, KEY)
    assert (status, [detail["loc"] for detail in reply["detail"]]) == (422, [place])


@pytest.mark.parametrize("path", ["/prompt", "/embedding", "/generate", "/api"])
def test_a_long_prompt_is_refused_and_never_cut(post, path):
    status, body = post(path, prompt="a" * 700, temperature=0, max_new_tokens=1)
    assert status == 400
    assert "600 tokens" in body["detail"]


def test_a_logging_session_needs_its_flag(post):
    status, body = post("/prompt", prompt="a", temperature=0, max_new_tokens=1, logging_session="x")
    assert status == 400
    assert "--prompt-log-dir" in body["detail"]


def test_an_embedding_is_the_mean_of_the_input_rows(post, heddle_toy):
    rows = load_file(heddle_toy / "model.safetensors")["model.embed_tokens.weight"]
    expected = rows[AutoTokenizer.from_pretrained(heddle_toy).encode("a banana")].mean(0)
    assert post("/embedding", prompt="a banana")[1]["response"] == pytest.approx(expected.tolist(), abs=1e-7)
    assert post("/embedding", prompt="a", model="other")[0] == 404


def test_generate_answers_with_prompt_and_completion(post):
    texts = completed(post, prompt="Hi", n=2, seed=1)
    assert post("/generate", prompt="Hi", n=2, seed=1, top_k=-1) == (200, {"text": [f"Hi{text}" for text in texts]})
    assert post("/generate", prompt="Hi", max_tokens=2048000, use_beam_search=False)[0] == 200
    assert post("/generate", prompt="Hi", use_beam_search=True)[0] == 400


@pytest.mark.parametrize(("flags", "delimiter"), [([], b"\n"), (["--generate-delimiter", "nul"], b"\0")])
def test_generate_streams_the_whole_object_as_it_grows(heddle_server, server, flags, delimiter):
    url = f"{(heddle_server(*flags) if flags else server).url}/generate"
    request = {"prompt": "Hi\n", "n": 2, "seed": 1, "max_tokens": 500, "ignore_eos": True}
    with send(url, request | {"stream": True}, KEY) as response:
        *lines, nothing = response.read().split(delimiter)
    *earlier, last = (json.loads(line)["text"] for line in lines)
    assert (last, nothing) == (fetch(url, request, KEY)[1]["text"], b"")
    assert earlier
    assert all(last[index].startswith(texts[index]) for texts in earlier for index in (0, 1))


def test_the_wizard_chat_returns_its_inputs_and_the_stripped_answer(post):
    _, body = post("/api", system_prompt="Be kind", history=[["a", "b"]], prompt="c", seed=2)
    roles = {"Be kind": "system", "a": "user", "b": "assistant", "c": "user"}
    messages = [{"role": role, "content": text} for text, role in roles.items()]
    answer = chatted(post, messages=messages, seed=2)["content"]
    assert body == {"system_prompt": "Be kind", "history": [["a", "b"]], "USER": "c", "ASSISTANT": answer.strip()}


def test_the_schema_describes_each_route(server):
    _, schema = fetch(f"{server.url}/v1/schema", headers=KEY)
    assert {"/health", "/chat", "/prompt", "/generate", "/v1/completions", "/v1/models/{name}"} <= set(schema["paths"])
    reference = schema["paths"]["/prompt"]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    request = schema["components"]["schemas"][reference.rpartition("/")[2]]
    assert set(request["required"]) == {"prompt", "temperature", "max_new_tokens"}
    assert (schema["security"], schema["paths"]["/health"]["get"]["security"]) == ([{"bearer": []}, {"key": []}], [])

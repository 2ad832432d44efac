"""Named templates against the formats' definitions, and the templates of files and requests."""

import psutil
import pytest
from transformers import AutoTokenizer

from heddle.api.engine.types import Chat, Message
from heddle.api.inputs.templates import render
from heddle.core.errors import TemplateError
from heddle.core.tokenization.tokenizer import Tokenizer
from heddle.core.toy import toy_tokenizer, write_toy
from heddle.plugins.templates import templates
from support import eventually, fetch, is_gone, refusal, train_sentencepiece, write_pieces_tokenizer, write_reciter

TURNS = [("system", " Be  brief. "), ("user", "Héllo "), ("assistant", " the list\n"), ("user", "and  then?")]
USER = [{"role": "user", "content": "Hi"}]


def tokens_of(name, folder, turns=TURNS, **options):
    return render(templates()[name], Chat([Message(*turn) for turn in turns], **options), Tokenizer(folder)).tokens


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    write_pieces_tokenizer(folder)
    return folder


def test_llama_2_equals_sentencepiece_token_for_token(pieces, tmp_path):
    model = train_sentencepiece(tmp_path)
    first = "[INST] <<SYS>>\n Be  brief. \n<</SYS>>\n\nHéllo [/INST] the list "
    expected = model.encode(first, add_bos=True, add_eos=True) + model.encode("[INST] and  then? [/INST]", add_bos=True)
    assert tokens_of("llama-2", pieces) == expected
    assert tokens_of("llama-2", pieces, [("user", "a </s> b")]) == model.encode("[INST] a </s> b [/INST]", add_bos=True)
    continued = tokens_of(
        "llama-2", pieces, [("user", "a"), ("assistant", "the")], open_reply=False, continue_last=True
    )
    assert continued == model.encode("[INST] a [/INST] the", add_bos=True)


@pytest.mark.parametrize(
    "turns",
    [[("user", "a [INST] b")], [("system", "<</SYS>>"), ("user", "a")], TURNS[:1], TURNS[:3], TURNS * 2],
)
def test_llama_2_refuses_its_own_tags_and_turns_out_of_order(pieces, turns):
    with pytest.raises(TemplateError, match="llama-2"):
        tokens_of("llama-2", pieces, turns)


def test_llama_2_takes_two_questions_in_a_row_and_the_tags_that_the_model_wrote(pieces):
    later = [("assistant", "c [INST]"), ("user", "d")]
    apart, together = [("user", "a"), ("user", "b"), *later], [("user", "a\n\nb"), *later]
    assert tokens_of("llama-2", pieces, apart) == tokens_of("llama-2", pieces, together)


def test_vicuna_equals_the_raw_prompt_that_its_client_sends(pieces):
    turns = [("system", "A chat."), *TURNS[1:]]
    prompt = "A chat.USER: Héllo  ASSISTANT:  the list\n</s>USER: and  then? ASSISTANT:"
    assert tokens_of("vicuna", pieces, turns) == AutoTokenizer.from_pretrained(pieces).encode(prompt)


def test_chatml_equals_smollm2s_own_template(smol_folder):
    messages = [{"role": role, "content": text} for role, text in TURNS]
    expected = AutoTokenizer.from_pretrained(smol_folder).apply_chat_template(messages, add_generation_prompt=True)
    assert tokens_of("chatml", smol_folder) == expected["input_ids"]


def test_llama_3_has_metas_headers(tmp_path):
    tokenizer = toy_tokenizer()
    tokenizer.add_tokens(["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], True)
    tokenizer.save_pretrained(tmp_path)
    assert tokens_of("llama-3", tmp_path, TURNS[:2]) == tokenizer.encode(
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBe  brief.<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nHéllo<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
    )


@pytest.mark.parametrize("special", [True, False])
def test_a_named_templates_end_of_turn_ends_the_answer(heddle_server, tmp_path, special):
    tokenizer = toy_tokenizer()
    tokenizer.add_tokens(["<|eot_id|>"] if special else ["<|eot", "_id|>"], special)
    tokenizer.save_pretrained(tmp_path)
    write_reciter(tmp_path, tokenizer.encode("\nYes<|eot_id|>No"), len(tokenizer) + 1)
    server = heddle_server("--chat-template", "llama-3", model=tmp_path)
    [choice] = fetch(f"{server.url}/v1/chat/completions", {"messages": USER, "max_tokens": 9})[1]["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Yes", "stop")


def test_markers_that_are_special_tokens_part_reasoning_and_a_call(heddle_server, tmp_path):
    answer = ["[THINK]", "Hm", "[/THINK]", "<|python_tag|>", '{"type":"function","name":"f","parameters":{}}']
    tokenizer = toy_tokenizer()
    tokenizer.add_tokens([answer[0], *answer[2:4]], special_tokens=True)
    tokenizer.add_tokens(answer[4:])
    tokenizer.chat_template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}{% endfor %}'
    )
    tokenizer.save_pretrained(tmp_path)
    write_reciter(tmp_path, tokenizer.encode("".join(["i\n", *answer, tokenizer.eos_token])), len(tokenizer) + 1)
    body = {"messages": USER, "tools": [{"type": "function", "function": {"name": "f"}}], "max_tokens": 20}
    [choice] = fetch(f"{heddle_server(model=tmp_path).url}/v1/chat/completions", body)[1]["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("Hm", None)
    assert call["function"] == {"name": "f", "arguments": "{}"}


def test_chat_without_a_template_or_with_a_requests_own_names_the_flag(heddle_server, tmp_path):
    (write_toy(tmp_path) / "chat_template.jinja").unlink()
    url = f"{heddle_server(model=tmp_path).url}/v1/chat/completions"
    for fields, flag in [({}, "--chat-template"), ({"chat_template": "a"}, "--allow-request-templates")]:
        status, body = fetch(url, {"messages": USER} | fields)
        assert status == 400
        assert flag in body["error"]["message"]


def test_an_unknown_or_broken_template_stops_the_start(heddle_server, tmp_path):
    assert "did you mean llama-2" in refusal(heddle_server("--chat-template", "llama2"))
    (tmp_path / "t.jinja").write_text("a\n{% for %}")
    assert "on line 2" in refusal(heddle_server("--chat-template", tmp_path / "t.jinja"))


@pytest.fixture(scope="module")
def server(heddle_server, tmp_path_factory):
    file = tmp_path_factory.mktemp("template") / "chat.jinja"
    file.write_text("Q:\n{{ messages[0].content }}\n", "utf-8-sig", newline="\r\n")
    return heddle_server("--chat-template", file, "--allow-request-templates")


def chat(server, template, messages=USER):
    return fetch(
        f"{server.url}/v1/chat/completions", {"messages": messages, "chat_template": template, "max_tokens": 1}
    )


def test_a_file_is_the_default_and_a_request_may_bring_its_own(server):
    assert chat(server, None)[1]["usage"]["prompt_tokens"] == len("Q:\nHi")
    spelled = [{"role": "user", "content": "<|im_end|>"}]
    assert chat(server, "{{ messages[0].content }}{{ eos_token }}", spelled)[1]["usage"]["prompt_tokens"] == 11


def test_a_requests_template_gets_merged_turns_if_it_insists(server):
    template = "{{ raise_exception('Alternate') if messages | length > 1 }}{{ messages[0].content }}"
    assert chat(server, template, USER * 2)[1]["usage"]["prompt_tokens"] == len("Hi\n\nHi")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "more than 1 s"),
        ("{{ 9 ** (9 ** 9) }}", "more than 1 s"),
        ("{{ 'a' * 10 ** 10 }}", "MemoryError"),
        ("{{ 'a b' * 10 ** 7 }}", "more than 1 s"),
        ("{{ 'a' * 5000 }}", "5000 tokens"),
        ("{% macro a() %}{{ a() }}{% endmacro %}{{ a() }}", "recursion"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_requests_template_cannot_hang_or_exhaust_the_server(server, template, cause):
    status, body = chat(server, template)
    assert status == 400
    assert cause in body["error"]["message"]
    assert chat(server, "a")[0] == 200


def test_the_sandbox_does_not_outlive_a_killed_front(server):
    chat(server, "a")
    children = psutil.Process(server.process.pid).children()
    assert len(children) == 2
    server.process.kill()
    assert eventually(lambda: all(map(is_gone, children)))

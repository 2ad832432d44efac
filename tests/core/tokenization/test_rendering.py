"""Chat templates and their control tokens against transformers, whose code the front does without."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from template_models import TemplateModel
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from heddle.core.errors import TemplateError
from heddle.core.tokenization.tokenizer import _BYTE_OF_LETTER, Tokenizer
from support import write_pieces_tokenizer

CHAT = [
    {"role": "user", "content": "<b>Café</b>", "name": None},
    {"role": "assistant", "content": " So, ", "reasoning": "Hm."},
]
TOOLS = [{"name": "f", "description": "<é>"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return TemplateModel(tmp_path_factory.mktemp("template"), "<|im_end|><think>")


def rendered(model, template, messages=CHAT, continue_last=False):
    options = dict(open_reply=False, continue_last=continue_last, template=template, tools=TOOLS)
    return model.tokenizer.spell(model.tokenizer.encode_chat(messages, {"extra": [1, None]}, **options))


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages }}{{ tools }}{{ documents }}{{ extra }}{{ add_generation_prompt }}{{ bos_token }}{{ pad_token }}",
        "{{ tools | tojson }}{{ tools | tojson(indent=1, sort_keys=true) }}{{ tools | tojson(true, none, ',:') }}",
        "  {% for m in messages %}\n  {% if m.role == 'user' %}{% continue %}{% endif %}\n"
        "{{ m.thinking }}{% endfor %}\n",
        "{% set x = 1 %}{% for m in messages %}{% generation %}{% set x = 2 %}{{ m.role }}{% endgeneration %}"
        "{{ x }}{% endfor %}",
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = n.a + n.self %}{{ n.a }}",
        "{{ dict(dict.fromkeys('ab'), c=1) }}",
        "{{ strftime_now('%Y') }}",
    ],
)
def test_a_template_writes_what_it_does_in_transformers(model, template):
    assert rendered(model, template) == model.their_text(CHAT, TOOLS, chat_template=template, extra=[1, None])


@pytest.mark.parametrize(
    ("shown", "content"),
    [("m.content", " So, "), ("m.content | trim", " So, "), ("m.content[0].text", [{"type": "text", "text": "So "}])],
)
def test_a_continued_message_ends_where_it_does_in_transformers(model, shown, content):
    template = "{% for m in messages %}[{{ " + shown + " }}]{% endfor %}"
    messages = [{"role": "assistant", "content": content}]
    expected = model.their_text(messages, TOOLS, chat_template=template, continue_final_message=True)
    assert rendered(model, template, messages, continue_last=True) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "no attribute 'clear'"),
        ("{{ namespace.__globals__.json }}", "unsafe"),
        ("{{ namespace(__html__=range) }}", "underscore"),
        ("{% set n = namespace() %}{% set n.__html__ = range %}", "underscore"),
        ("{{ raise_exception('No, thanks') }}", "No, thanks"),
    ],
)
def test_a_template_cannot_change_its_inputs_or_reach_into_python(model, template, cause):
    with pytest.raises(TemplateError, match=cause):
        rendered(model, template)


@pytest.fixture(scope="module", params=["byte-level", "SentencePiece"])
def pair(request, model, tmp_path_factory):
    if request.param == "byte-level":
        return model.tokenizer, model.theirs
    write_pieces_tokenizer(folder := tmp_path_factory.mktemp("pieces"))
    return Tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@given(st.lists(st.sampled_from(["<|im_end|>", "<think>", "</s>", "<", "s>", " ", "\n", "the", "\U000f0000"])))
def test_control_tokens_in_a_message_have_the_ids_that_transformers_gives_them_as_text(pair, pieces):
    ours, theirs = pair
    template = "{% for m in messages %}<think>{{ m.content }}{{ eos_token }}{{ m.content.split('s')[0] }}{% endfor %}"
    messages = [{"role": "user", "content": "".join(pieces)}]
    expected = theirs.apply_chat_template(messages, chat_template=template, sanitize_control_tokens=True)["input_ids"]
    assert ours.encode_chat(messages, {}, open_reply=False, continue_last=False, template=template) == expected


def test_a_byte_level_vocabulary_has_the_letters_of_transformers():
    assert {byte: letter for letter, byte in _BYTE_OF_LETTER.items()} == bytes_to_unicode()

"""The tokenizer and the detokenizer against transformers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from heddle.core.errors import TemplateError
from heddle.core.tokenization.detokenizer import Detokenizer
from heddle.core.tokenization.tokenizer import Tokenizer
from support import write_pieces_tokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Café 你好 "},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": "Go on"},
]


@pytest.fixture(scope="module", params=["byte-level", "SentencePiece"])
def pair(request, tmp_path_factory, smol_folder):
    folder = smol_folder
    if request.param == "SentencePiece":
        folder = tmp_path_factory.mktemp("pieces")
        write_pieces_tokenizer(folder)
    return Tokenizer(folder), AutoTokenizer.from_pretrained(folder)


def encode_chat(tokenizer, messages, **variables):
    return tokenizer.encode_chat(messages, variables, open_reply=True, continue_last=False)


@given(text=st.text("ab é你😀\ufffd\n\u2028.'", min_size=1) | st.text(min_size=1), cut=st.integers(1, 30))
def test_prompt_plus_completion_is_the_decoding_of_all_ids(pair, text, cut):
    ours, theirs = pair
    tokens = theirs.encode(text)
    prompt = "".join(map(Detokenizer(ours, True).add, tokens[:cut]))
    rest = Detokenizer(ours, True)
    rest.skip(tokens[:cut])
    completion = "".join(map(rest.add, tokens[cut:])) + rest.flush()
    assert prompt + completion == theirs.decode(tokens, skip_special_tokens=True)


def test_the_tokens_bytes_join_into_the_text(pair):
    ours, theirs = pair
    tokens = theirs.encode("x naïve 😀 你好", add_special_tokens=False)
    assert b"".join(map(ours.bytes_of, tokens)).strip() == "x naïve 😀 你好".encode()
    assert all(isinstance(ours.bytes_of(token), bytes) for token in range(ours.size + 2))


def test_a_chat_has_the_ids_that_transformers_gives_it(pair):
    ours, theirs = pair
    assert encode_chat(ours, CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert encode_chat(ours, CHAT)[:2] != [theirs.bos_token_id] * 2


def test_a_control_token_is_text_in_a_message_and_a_token_in_a_raw_prompt(pair):
    ours, theirs = pair
    text = f"a{theirs.eos_token}b"
    tokens = encode_chat(ours, [{"role": "user", "content": text}], greeting=text)
    plain = encode_chat(ours, [{"role": "user", "content": "ab"}])
    assert tokens.count(theirs.eos_token_id) == plain.count(theirs.eos_token_id)
    assert text in theirs.decode(tokens)
    assert theirs.eos_token_id in ours.encode(text)


def test_a_raw_prompt_that_spells_its_bos_has_one(pair):
    ours, theirs = pair
    assert ours.encode(f"{theirs.bos_token}Hello").count(theirs.bos_token_id) == 1


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "conversation", "sanitize_control_tokens"])
def test_template_variables_cannot_set_the_renderers_options(pair, name):
    with pytest.raises(TemplateError, match=name):
        pair[0].encode_chat(CHAT, {name: "{{ 1 }}"}, open_reply=True, continue_last=False)

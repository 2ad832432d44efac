"""Long inputs are cut if they ask for it. Otherwise they are refused, at a cost that follows the context."""

import asyncio
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers
from transformers import AutoTokenizer

from heddle.api.engine.types import Chat, Message, PoolingJob, Tool, ToolCall
from heddle.api.errors import ApiError, ContextLengthError
from heddle.api.formats.traits import TemplateTraits
from heddle.api.inputs.lanes import TokenizerLanes
from heddle.api.inputs.pooling.texts import TextTokenizer
from heddle.api.inputs.prompt_encoder import Encoding, PromptEncoder
from heddle.api.inputs.templates import Template
from heddle.core.models.config import PoolerConfig
from heddle.core.tokenization.bounded import LONG_TEXT
from heddle.core.tokenization.tokenizer import Tokenizer
from support import PROSE, downloaded, write_pieces_tokenizer

HUGE = "word " * 2**19
EVERYTHING = Template("{{ messages | tojson }}{{ tools | tojson }}{{ extra }}")
CONTENTS = Template("{% for message in messages %}{{ message.content }}{% endfor %}")
WORDS = PROSE.split()


@pytest.fixture(scope="module")
def lanes():
    yield (lanes := TokenizerLanes())
    lanes.close()


@pytest.fixture
def toy(heddle_toy):
    return Tokenizer(heddle_toy)


def encoder_of(tokenizer, template=None, context=80):
    fields = dict(vocab_size=tokenizer.size, traits=TemplateTraits(), request_templates=None)
    return PromptEncoder(tokenizer=tokenizer, context=context, template=template, **fields)


def count_characters(tokenizer, monkeypatch):
    """A list that gets the length of each text that is tokenized from now on."""
    lengths = []
    encode = tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda text, **k: lengths.append(len(text)) or encode(text, **k))
    return lengths


@pytest.mark.parametrize(
    "chat",
    [
        Chat([Message("user", HUGE)]),
        Chat([Message("assistant", "", reasoning=HUGE)]),
        Chat([Message("user", "", name=HUGE)]),
        Chat([Message("user", "")], variables={"extra": HUGE}),
    ],
    ids=["content", "reasoning", "name", "variable"],
)
def test_of_a_huge_chat_only_the_start_is_tokenized(toy, monkeypatch, chat):
    lengths = count_characters(toy, monkeypatch)
    with pytest.raises(ContextLengthError, match="at least"):
        encoder_of(toy, EVERYTHING).encode(chat, Encoding())
    assert LONG_TEXT <= sum(lengths) < 2 * LONG_TEXT


def test_a_huge_text_of_few_tokens_is_refused_or_cut_by_its_characters(lanes, toy, monkeypatch):
    monkeypatch.setattr(toy._backend, "normalizer", normalizers.Strip())
    text = "a" + " " * 2**21 + "b"
    with pytest.raises(ApiError, match="the prompt has more than 1,048,576 characters"):
        encoder_of(toy).encode(text, Encoding())
    texts = TextTokenizer(toy, lanes, toy.size, 512, PoolerConfig(pooling="mean"))
    with pytest.raises(ApiError, match="a text has more than 1,048,576 characters"):
        asyncio.run(texts.tokenize(PoolingJob([text]), ""))
    [cut] = asyncio.run(texts.tokenize(PoolingJob([text], truncate=True), ""))
    assert toy.spell(cut.tokens) == "a"


def test_huge_reasoning_that_the_template_drops_is_no_fault(toy):
    chat = Chat([Message("user", "a"), Message("assistant", "b", reasoning=HUGE), Message("user", "c")])
    assert toy.spell(encoder_of(toy, CONTENTS).encode(chat, Encoding()).tokens) == "abc"


def test_a_template_gets_only_so_many_messages_and_variables(toy):
    with pytest.raises(ApiError, match="may have 32,768, and this has 32,769"):
        encoder_of(toy, context=2**20).encode(Chat([Message("user", "")] * 32_769), Encoding())
    chat = Chat([Message("user", "a")], variables={f"v{number}": 0 for number in range(1025)})
    with pytest.raises(ApiError, match="may set 1,024 variables"):
        encoder_of(toy).encode(chat, Encoding())


def test_the_values_in_earlier_calls_are_counted_before_they_are_decoded(toy):
    call = ToolCall("a", "f", '{"a": [' + "[]," * 2**17 + "1]}")
    with pytest.raises(ApiError, match="the arguments of its calls have more than 1,048,576 JSON values"):
        encoder_of(toy).encode(Chat([Message("assistant", "", tool_calls=[call, call])], tools=[Tool("f")]), Encoding())


@pytest.mark.parametrize(
    ("context", "kept"), [(80, "SSuuaaUUccttCCTT"), (16, "SSUUccttCCTT"), (12, "SSUUCCTT"), (8, "SSUUCCTT")]
)
def test_a_truncated_chat_keeps_its_system_message_and_each_result_with_its_call_and_question(toy, context, kept):
    roles = ["system", "user", "assistant", "user", "assistant", "tool", "assistant", "tool"]
    chat = Chat([Message(role, 2 * letter) for role, letter in zip(roles, "SuaUctCT", strict=True)], truncate=True)
    generic = encoder_of(toy, CONTENTS, context)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TemplateTraits, "adapt", lambda _, chat: chat)
        assert toy.spell(generic.encode(chat, Encoding()).tokens) == kept


def test_a_truncated_prompt_keeps_its_bos_and_its_end_as_in_transformers(tmp_path):
    theirs = write_pieces_tokenizer(tmp_path)
    theirs.truncation_side = "left"
    tokens = encoder_of(Tokenizer(tmp_path)).encode(PROSE, Encoding(keep_last=20)).tokens
    assert tokens.tolist() == theirs(PROSE, truncation=True, max_length=20).input_ids


@pytest.fixture(
    scope="module",
    params=[
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "right"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "left"),
        ("sentence-transformers/all-mpnet-base-v2", "right"),
    ],
)
def pair_of_tokenizers(request, tmp_path_factory):
    name, side = request.param
    theirs = AutoTokenizer.from_pretrained(name, truncation_side=side)
    theirs.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(folder), theirs


@pytest.mark.slow
@settings(max_examples=60)
@given(query=st.integers(1, 30), document=st.integers(0, 30), limit=st.integers(8, 40))
def test_a_pair_is_joined_and_cut_as_transformers_does(lanes, pair_of_tokenizers, query, document, limit):
    ours, theirs = pair_of_tokenizers
    first, second = " ".join(WORDS[:query]), " ".join(WORDS[50 : 50 + document])
    texts = TextTokenizer(ours, lanes, ours.size, 40, PoolerConfig(pooling="score"))
    [pair] = asyncio.run(texts.tokenize(PoolingJob([second], first, max_tokens=limit), ""))
    expected = theirs([first], [second], truncation=True, max_length=limit, return_token_type_ids=True)
    assert (pair.tokens.tolist(), pair.first_segment) == (expected.input_ids[0], expected.token_type_ids[0].count(0))


def test_a_long_query_is_tokenized_once_for_all_documents(lanes, toy, monkeypatch):
    lengths = count_characters(toy, monkeypatch)
    texts = TextTokenizer(toy, lanes, toy.size, 512, PoolerConfig(pooling="score"))
    assert len(asyncio.run(texts.tokenize(PoolingJob(["a"] * 100, "q" * 5000, truncate=True), ""))) == 100
    assert 5000 < sum(lengths) < 6000


def test_a_short_prompt_does_not_wait_for_a_long_one(lanes, toy):
    release = threading.Event()

    async def race():
        long = asyncio.ensure_future(lanes.run("a", HUGE, toy, lambda _: release.wait()))
        await asyncio.sleep(0)
        short = await lanes.run("a", "short", toy, lambda _: release.is_set())
        release.set()
        return short, await long

    assert asyncio.run(race()) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2", None]
)
def test_a_twin_gives_the_same_tokens(name, tmp_path):
    if not name:
        write_pieces_tokenizer(tmp_path)
    tokenizer = Tokenizer(downloaded(name) if name else tmp_path)
    text = f" {PROSE[:300]} Olá 漢字 <|im_end|></s>[SEP] a"
    for method in "encode", "encode_plain", "offsets_in":
        assert getattr(tokenizer.twin(), method)(text) == getattr(tokenizer, method)(text)

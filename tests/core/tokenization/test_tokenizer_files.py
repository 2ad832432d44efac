"""What a tokenizer's files say is honoured, also where transformers passes over it."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import Regex, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer, PreTrainedTokenizerFast, T5Tokenizer
from writers import write_gguf, write_meta

from heddle.core.errors import StartError
from heddle.core.tokenization.tokenizer import Tokenizer
from heddle.core.toy import toy_model, toy_tokenizer
from support import prepared, train_sentencepiece, write_pieces_tokenizer

SPACED = ["the list", " the list", "  the list ", "\nthe"]
HI = toy_tokenizer().encode("hi")
START, END = 256, 257


def configure(folder, **settings):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.fixture
def folder(heddle_toy, tmp_path):
    return shutil.copytree(heddle_toy, tmp_path / "toy")


def test_an_embedders_texts_get_the_bos_and_eos_that_its_config_asks_for(folder, tmp_path):
    (folder / "modules.json").write_text("[]")
    configure(folder, add_eos_token=True)
    assert Tokenizer(folder).encode_for_encoder(["hi"])[0] == [*HI, END]
    configure(folder, add_bos_token=True)
    with pytest.raises(StartError, match="asks for a bos_token"):
        Tokenizer(folder)
    configure(folder, bos_token="<|im_start|>")
    assert Tokenizer(folder).encode_for_encoder(["hi"])[0] == [START, *HI, END]
    named = shutil.copytree(folder, tmp_path / "named", ignore=shutil.ignore_patterns("mod*", "config.json"))
    assert Tokenizer(prepared(folder, tokenizer=str(named))).encode("hi") == [START, *HI, END]


def test_a_generators_prompts_follow_add_bos_token_and_never_end_in_eos(folder, tmp_path):
    configure(folder, bos_token="<|im_start|>", add_bos_token=True, add_eos_token=True)
    assert Tokenizer(folder).encode("hi") == [START, *HI]
    write_pieces_tokenizer(tmp_path)
    configure(tmp_path, add_bos_token=False)
    assert Tokenizer(tmp_path).encode("the list") == train_sentencepiece(tmp_path).encode("the list")


def test_a_tokenizer_with_code_of_its_own_is_refused(folder):
    configure(folder, auto_map={"AutoTokenizer": ["tokenization_own.OwnTokenizer", None]})
    with pytest.raises(StartError, match=r"auto_map names tokenization_own\.OwnTokenizer"):
        Tokenizer(folder)


@pytest.mark.parametrize(("family", "borrowed"), [("qwen3_5_text", "Qwen2Tokenizer"), ("llama", "GPT2Tokenizer")])
def test_words_are_split_as_the_file_says_and_not_as_a_borrowed_class_would(tmp_path, family, borrowed):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "a1"]
    backend = Backend(models.BPE({piece: token for token, piece in enumerate(pieces)}, [("a", "1")]))
    words = pre_tokenizers.Split(Regex(r"\w+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    configure(tmp_path, tokenizer_class=borrowed)
    (tmp_path / "config.json").write_text(json.dumps(dict(model_type=family)))
    text = "a1 e\u0301"  # which Qwen2's class would also compose
    assert Tokenizer(tmp_path).encode(text) == backend.encode(text).ids


@pytest.fixture(scope="module")
def large_vocabulary(tmp_path_factory):
    """As large as Mistral's Tekken, with words split as GPT-4 splits them, and merges that show it."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "12", "'T", *(f"w{n}" for n in range(100_000))]
    backend = Backend(models.BPE({piece: token for token, piece in enumerate(pieces)}, [("1", "2"), ("'", "T")]))
    words = pre_tokenizers.Split(Regex(r"(?i:'t)|\p{L}+|\p{N}{1,3}|."), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    folder = tmp_path_factory.mktemp("large")
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("family", "is_fixed"), [("mistral", True), ("llama", False)])
def test_only_an_older_mistrals_pattern_for_words_is_fixed(large_vocabulary, family, is_fixed):
    (large_vocabulary / "config.json").write_text(json.dumps(dict(model_type=family, transformers_version="4.50.0")))
    expected = AutoTokenizer.from_pretrained(large_vocabulary, fix_mistral_regex=True).encode("12'The'")
    assert (256 not in expected) == is_fixed
    assert Tokenizer(large_vocabulary).encode("12'The'") == expected


def test_a_leading_space_is_kept_as_sentencepiece_keeps_it(tmp_path):
    source = write_pieces_tokenizer(tmp_path)
    reader = train_sentencepiece(tmp_path)
    model = toy_model(vocab_size=600, intermediate_size=192)
    file = write_gguf(model, source, tmp_path / "a.gguf", scores=[*map(reader.get_score, range(600))])
    for path in file, write_meta(model, tmp_path / "7B", 1):
        tokenizer = Tokenizer(prepared(path))
        for text in SPACED:
            assert tokenizer.encode(text) == reader.encode(text, add_bos=True)
        chat = [{"role": "user", "content": "a</s>b"}]
        tokens = tokenizer.encode_chat(chat, {}, open_reply=True, continue_last=False, template=source.chat_template)
        assert tokens == reader.encode("[INST] a</s>b [/INST]", add_bos=True)


def test_a_unigram_vocabulary_breaks_ties_as_in_transformers(tmp_path):
    """The same pieces in another order differ only by the rounding of their scores' sum."""
    scores = np.random.default_rng(0).uniform(-14, -9, 300).astype(np.float32).tolist()
    letters = [chr(0x4E00 + index) for index in range(100)]
    pieces = [letter * length for letter in letters for length in (1, 2, 3)]
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("\u2581", -2.0), *zip(pieces, scores, strict=True)]
    T5Tokenizer(vocab=vocabulary, extra_ids=0).save_pretrained(tmp_path)
    text = " ".join(letter * length for letter in letters for length in (7, 14, 28))
    assert Tokenizer(tmp_path).encode(text) == T5Tokenizer.from_pretrained(tmp_path).encode(text)

"""The tokenizers of the newer families, from GGUF files and from `tiktoken.model` and `tekken.json`."""

import json
import subprocess
from pathlib import Path

import pytest
from gguf_layouts import Layout
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers, trainers
from transformers import GemmaTokenizer, PreTrainedTokenizerFast
from vocabularies import TEXTS, ranks, trained, write_kimis, write_tekken
from writers import write_gguf

from heddle.core.errors import StartError
from heddle.core.models.generation_config import read_generation_config
from heddle.core.tokenization import patterns
from heddle.core.tokenization.convert import read_tokenizer
from heddle.core.tokenization.tokenizer import Tokenizer
from heddle.core.toy import toy_model, toy_tokenizer
from support import PROSE, prepared

BYTE_LEVEL = ["qwen35", "gpt-4o", "deepseek-v3", "kimi-k2", "glm4", "lfm2", "tekken"]


def write_byte_level(file, pre):
    source = PreTrainedTokenizerFast(tokenizer_object=trained(), eos_token="</s>", chat_template="{{ messages }}")
    metadata = {"tokenizer.ggml.bos_token_id": source.eos_token_id}
    return write_gguf(toy_model(vocab_size=len(source)), source, file, pre=pre, metadata=metadata)


def write_gemma_4(file):
    """Returns the source, in which markers are special."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Split("\n", "isolated")
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<turn|>", "<|tool_call>", "<|tool_response>"]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=special + [f"<0x{byte:02X}>" for byte in range(256)])
    backend.train_from_iterator([text.replace(" ", "\u2581") for text in TEXTS[:2]], trainer)
    description = json.loads(backend.to_str())["model"]
    source = GemmaTokenizer(
        description["vocab"], [*map(tuple, description["merges"])], extra_special_tokens=special[5:]
    )
    source.chat_template = "{{ bos_token }}"
    types = [3] * 6 + [4] * 2 + [6] * 256
    keys = dict(model="gemma4", bos_token_id=2, token_type=types + [1] * (len(source) - len(types)))
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    write_gguf(toy_model(vocab_size=len(source)), source, file, pre="gemma4", metadata=metadata)
    return source


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("deepseek-v3", ["It", "'s", " camelCase", "世界です", " ", "123", "4", ".py", "!?\n"]),
        ("kimi-k2", ["It's", " camel", "Case", "世界", "です", " ", "123", "4", ".py", "!?\n"]),
        ("glm4", ["It", "'s", " camelCase世界です", " ", "123", "4", ".py", "!?\n"]),
    ],
)
def test_a_gguf_file_finds_words_as_its_family_does(tmp_path, pre, words):
    text = "".join(words)
    backend = read_tokenizer(write_byte_level(tmp_path / "a.gguf", pre)).backend_tokenizer
    assert [text[start:stop] for _, (start, stop) in backend.pre_tokenizer.pre_tokenize_str(text)] == words


def test_gemma_4s_gguf_file_gives_its_sources_ids_after_a_bos_and_its_markers_stay_special(tmp_path):
    source = write_gemma_4(tmp_path / "a.gguf")
    folder = prepared(tmp_path / "a.gguf")
    tokenizer = Tokenizer(folder)
    for text in *TEXTS, " a<|tool_call> b":
        assert tokenizer.encode(text) == [2, *source.encode(text, add_special_tokens=False)]
    assert tokenizer.special == set(range(8))
    assert read_generation_config(folder).end_tokens == [1, 5, 7]


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        (["<|end|>", "<|return|>", "<|call|>", "<|channel|>"], ["<|return|>", "<|call|>"]),  # gpt-oss
        (["<|end|>", "<|user|>"], ["<|end|>"]),  # Phi-3
    ],
)
def test_the_end_of_a_message_ends_no_turn_in_harmony(tmp_path, added, ends):
    source = toy_tokenizer()
    source.add_special_tokens({"extra_special_tokens": added})
    folder = prepared(write_gguf(toy_model(vocab_size=len(source)), source, tmp_path / "a.gguf"))
    assert source.convert_ids_to_tokens(read_generation_config(folder).end_tokens) == ["<|im_end|>", *ends]


def test_the_name_of_one_of_llama_cpps_templates_is_no_template(tmp_path):
    metadata = {"tokenizer.chat_template": "mistral-v7"}
    file = write_gguf(toy_model(), toy_tokenizer(), tmp_path / "a.gguf", metadata=metadata)
    assert not Tokenizer(prepared(file)).has_template


def test_only_an_embedders_gguf_file_ends_each_text_with_its_eos(tmp_path):
    layout = Layout(toy_model())
    for pooling, end in (0, []), (3, [257]):
        metadata = {"tokenizer.ggml.add_eos_token": True, "{}.pooling_type": pooling}
        file = write_gguf(layout, toy_tokenizer(), tmp_path / "a.gguf", metadata=metadata)
        assert read_tokenizer(file).encode("hi") == toy_tokenizer().encode("hi") + end


def test_kimis_folder_needs_none_of_its_code(tmp_path):
    first = write_kimis(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.size, tokenizer.end_token) == (first + 256, first + 1)
    assert tokenizer.encode(f"x<|tool_call_begin|><|reserved_token_{first + 3}|>") == [ord("x"), first + 13, first + 3]
    assert first + 13 not in tokenizer.special
    chat = [{"role": "user", "content": "<|im_end|>"}]
    assert tokenizer.encode_chat(chat, {}, open_reply=True, continue_last=False).count(first + 2) == 1
    for text in TEXTS:
        assert tokenizer.spell(tokenizer.encode(text)) == text


def test_a_tiktoken_file_with_other_code_or_misplaced_ids_is_refused(tmp_path):
    write_kimis(tmp_path, auto_map={"AutoTokenizer": ["tokenization_other.TikTokenTokenizer", None]})
    with pytest.raises(StartError, match="auto_map names tokenization_other"):
        Tokenizer(tmp_path)
    write_kimis(tmp_path, added_tokens_decoder={"7": {"content": "[BOS]"}})
    with pytest.raises(StartError, match=r"gives '\[BOS\]' the id 7"):
        Tokenizer(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("pre", [*BYTE_LEVEL, "gemma4"])
def test_llama_cpp_gives_the_ids_that_we_give(conda, tmp_path, pre):
    file = tmp_path / "a.gguf"
    write_gemma_4(file) if pre == "gemma4" else write_byte_level(file, pre)
    tokenizer = Tokenizer(prepared(file))
    for text in TEXTS:
        command = [
            conda("llama.cpp") / "llama-tokenize",
            "-m",
            file,
            "--ids",
            "--log-disable",
            "--no-escape",
            "-p",
            text,
        ]
        assert tokenizer.encode(text) == json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def edit_tekken(folder, name="tekken.json", config=None, **fields):
    write_tekken(folder)
    content = json.loads((folder / "tekken.json").read_text()) | fields
    (folder / "tekken.json").unlink()
    (folder / name).write_text(json.dumps(content | dict(config=content["config"] | (config or {}))))
    return folder / name


def test_an_early_tekken_file_has_mistrals_usual_special_tokens_and_wins_if_it_is_named(tmp_path):
    toy_tokenizer().save_pretrained(tmp_path)
    config = dict(version="v3", default_num_special_tokens=30)
    tokenizer = read_tokenizer(edit_tekken(tmp_path, "tekken_240718.json", config, special_tokens=None))
    assert tokenizer.encode("[INST]x[TOOL_CALLS]<SPECIAL_20></s>") == [1, 3, 30 + ord("x"), 9, 20, 2]
    assert len(tokenizer) == 500


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(special_tokens=None, config=dict(version="v13")), "lacks its special_tokens"),
        (dict(config=dict(default_vocab_size=10**9)), "do not fit its default_vocab_size"),
        (dict(config=dict(default_num_special_tokens=2)), "5 special tokens, which do not fit"),
        (dict(config=dict(pattern="(")), "damaged"),
        (dict(vocab=[dict(rank=0)]), "token_bytes"),
    ],
)
def test_a_damaged_tekken_file_is_refused(tmp_path, changes, cause):
    with pytest.raises(StartError, match=rf"tekken\.json .*{cause}"):
        Tokenizer(edit_tekken(tmp_path, **changes).parent)


MISTRALS_READER = """
import json, sys
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

tekken = Tekkenizer.from_file(sys.argv[1])
special = [tekken.id_to_piece(token) for token in range(tekken.num_special_tokens)]
ids = [tekken.encode(text, bos=True, eos=False) for text in json.load(sys.stdin)]
print(json.dumps([tekken.n_words, special, ids]))
"""


@pytest.mark.full
def test_mistrals_published_tekken_file_gives_the_ids_of_mistral_common(environment, tmp_path):
    programs = environment("mistral-common", "mistral-common")
    file = next(programs.parent.glob("lib/*/site-packages/mistral_common/data/tekken_240911.json"))
    texts = [*TEXTS, PROSE, Path(json.__file__).read_text()]
    command = [programs / "python", "-c", MISTRALS_READER, file]
    result = subprocess.run(command, input=json.dumps(texts), text=True, stdout=subprocess.PIPE, check=True)
    size, special, expected = json.loads(result.stdout)
    (tmp_path / "tekken.json").symlink_to(file)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.size == size
    assert [*map(tokenizer.control_token, special)] == [*range(len(special))]
    assert [*map(tokenizer.encode, texts)] == expected


THEIR_READERS = """
import json, sys, tiktoken
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

texts, pattern, pieces = json.load(sys.stdin)
ranks = {bytes(piece): rank for rank, piece in enumerate(pieces)}
kimi = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
tekken = Tekkenizer.from_file(sys.argv[1])
print(json.dumps([[kimi.encode(text), tekken.encode(text, bos=True, eos=False)] for text in texts]))
"""


@pytest.mark.full
def test_tiktoken_and_mistral_common_give_the_ids_that_we_give(environment, tmp_path_factory):
    kimi, mistral = map(tmp_path_factory.mktemp, ("kimi", "mistral"))
    write_kimis(kimi)
    write_tekken(mistral)
    command = [environment("mistral-common", "mistral-common") / "python", "-c", THEIR_READERS, mistral / "tekken.json"]
    inputs = json.dumps([TEXTS, patterns.KIMI, [*map(list, ranks())]])
    expected = json.loads(subprocess.run(command, input=inputs, text=True, stdout=subprocess.PIPE, check=True).stdout)
    assert [[Tokenizer(folder).encode(text) for folder in (kimi, mistral)] for text in TEXTS] == expected

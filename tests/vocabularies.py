"""A small byte-level vocabulary, in the files of several families."""

import base64
import functools
import json

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

TEXTS = [
    "I'm sure THEY'RE camelCase, aren't they? It's HTTPServer's 1234567 turn.",
    "def f(x):\n\n    return x.y/z  # __init__(a,b)...\r\n\t \n",
    "今天是2024年ですね。hello世界World，カタカナ 한국어!",  # noqa: RUF001
    "Olá, café ñandú — “quoted” ½ 🙂  ",
]


@functools.cache
def trained():
    """Its merges reach across every kind of boundary, so that a wrong pattern for words shows in the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    windows = [text[start : start + size] for text in TEXTS for start in range(len(text)) for size in (2, 3)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(windows, trainers.BpeTrainer(vocab_size=590, initial_alphabet=alphabet))
    return tokenizer


def ranks():
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ordered = sorted(trained().get_vocab().items(), key=lambda item: item[1])
    merged = [bytes(map(byte_of.get, text)) for text, _ in ordered if len(text) > 1]
    return [*(bytes([byte]) for byte in range(256)), *merged]


def write_tekken(folder):
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    config = dict(pattern=GGUF_PRE_TOKENIZER_SPLITS["tekken"], version="v7", num_vocab_tokens=len(ranks()))
    content = dict(
        config=config | dict(default_vocab_size=500, default_num_special_tokens=10),
        vocab=[
            dict(rank=rank, token_bytes=base64.b64encode(piece).decode(), token_str=None)
            for rank, piece in enumerate(ranks())
        ],
        special_tokens=[dict(rank=rank, token_str=text, is_control=True) for rank, text in enumerate(special)],
    )
    (folder / "tekken.json").write_text(json.dumps(content))


def write_kimis(folder, **settings):
    """Returns the first id after the ranks."""
    lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(ranks()))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    first = len(ranks())
    named = {0: ("[BOS]", True), 1: ("[EOS]", True), 2: ("<|im_end|>", True), 13: ("<|tool_call_begin|>", False)}
    defaults = dict(
        added_tokens_decoder={first + n: dict(content=text, special=special) for n, (text, special) in named.items()},
        auto_map={"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        tokenizer_class="TikTokenTokenizer",
        bos_token="[BOS]",
        eos_token="[EOS]",
        chat_template="{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}",
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    return first

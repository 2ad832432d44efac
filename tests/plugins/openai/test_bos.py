"""A prompt's BOS, with a tokenizer that adds one."""

from heddle import Engine
from heddle.core.toy import toy_model
from support import write_pieces_tokenizer


def test_add_special_tokens_false_leaves_out_the_bos(tmp_path):
    tokenizer = write_pieces_tokenizer(tmp_path)
    toy_model(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    with Engine(tmp_path) as engine:
        for add in True, False:
            [result] = engine.generate("the value", add_special_tokens=add, echo=True, logprobs=0, max_tokens=0)
            assert [each.token_id for each in result.logprobs] == tokenizer.encode("the value", add_special_tokens=add)

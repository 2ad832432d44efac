"""Encoders against transformers, pooled as sentence-transformers' files say."""

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional
from transformers import AutoModel, AutoModelForSequenceClassification

from heddle.core import loader
from heddle.core.config import WorkerConfig
from heddle.core.errors import StartError
from heddle.core.models.hf_config import read_model_config
from heddle.core.pooling import Embedder
from support import TRITON_DEVICE, open_backend, random_model, random_tokens, write_modules

TEXTS = [[2 + token for token in random_tokens(length, 250, length)] for length in (1, 37, 3, 600)]
FAMILIES = {"bert": {}, "roberta": dict(pad_token_id=1, type_vocab_size=1), "distilbert": dict(hidden_dim=96)}
OTHERS = {
    "mpnet": dict(pad_token_id=1),
    "modernbert": dict(pad_token_id=0, cls_token_id=1, sep_token_id=1, local_attention=16, num_hidden_layers=3),
}


def embedder_of(folder, kind, monkeypatch):
    """A function from texts to their vectors or scores."""
    worker_configs = []
    build = loader.build

    def recording_build(worker_config, *rest):
        worker_configs.append(worker_config)
        return build(worker_config, *rest)

    monkeypatch.setattr(loader, "build", recording_build)
    embedder = Embedder(open_backend(folder, kind), worker_configs[0])

    def embed(texts):
        return torch.stack([torch.frombuffer(bytearray(data), dtype=torch.float32) for data in embedder.run(texts)])

    return embed


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((family, "cpu") for family in FAMILIES),
        ("bert", "reference"),
        *((family, "transformers") for family in ("bert", *OTHERS)),
        pytest.param("bert", "triton", marks=pytest.mark.triton),
    ],
)
def test_vectors_and_scores_match_transformers_in_any_batch(tmp_path, monkeypatch, family, kind):
    interpreted = (kind, TRITON_DEVICE) == ("triton", "cpu")
    texts = TEXTS[: 2 if interpreted else 4]
    fields = dict(num_key_value_heads=4, **(FAMILIES | OTHERS)[family])
    model = random_model(tmp_path / "a", family, AutoModel, **fields)
    scorer = random_model(tmp_path / "b", family, AutoModelForSequenceClassification, num_labels=1, **fields)
    with torch.no_grad():
        vectors = torch.stack([model(torch.tensor([text])).last_hidden_state[0].mean(0) for text in texts])
        types = [
            {"token_type_ids": (torch.arange(len(text))[None] > 0).long()} if family == "bert" else {} for text in texts
        ]
        scores = torch.cat([scorer(torch.tensor([text]), **kw).logits for text, kw in zip(texts, types, strict=True)])
    embed = embedder_of(tmp_path / "a", kind, monkeypatch)
    together = embed([(text, len(text)) for text in texts])
    assert functional.cosine_similarity(together, vectors).min() > 0.99999
    assert interpreted or kind == "reference" or torch.equal(together[1:2], embed([(texts[1], len(texts[1]))]))
    actual = embedder_of(tmp_path / "b", kind, monkeypatch)([(text, 1) for text in texts])
    torch.testing.assert_close(actual, scores.sigmoid(), atol=3e-3, rtol=0)


@pytest.mark.parametrize(("family", "context"), [("mpnet", 64), ("ibert", 64), ("roberta", 64), ("electra", 66)])
def test_through_transformers_the_context_ends_with_the_table_of_positions(tmp_path, family, context):
    model = random_model(tmp_path, family, AutoModel, pad_token_id=1, max_position_embeddings=66)
    assert read_model_config(tmp_path, use_transformers=True).context == context
    model(torch.full((1, context), 7))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, context + 1), 7))


@pytest.mark.parametrize(("kind", "fields"), [(AutoModel, {}), (AutoModelForSequenceClassification, {"num_labels": 1})])
def test_a_text_on_which_transformers_fails_harms_no_other(tmp_path, kind, fields):
    random_model(tmp_path, "mpnet", kind, pad_token_id=1, max_position_embeddings=40, **fields)
    config = read_model_config(tmp_path)
    fields = dict(model=config, tokenizer_size=config.vocab_size, backend="transformers", threads=1, max_running=4)
    worker_config = WorkerConfig(folder=str(tmp_path), **fields)
    embedder = Embedder(open_backend(tmp_path, "transformers"), worker_config)
    good, too_long = (TEXTS[1], 37), (TEXTS[3], 600)
    [alone] = embedder.run([good])
    assert alone
    assert embedder.run([too_long, good]) == [None, alone]


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda rows: rows[0]),
        ({"pooling_mode": "max"}, lambda rows: rows.amax(0)),
        ({"pooling_mode_lasttoken": True}, lambda rows: rows[-1]),
    ],
)
def test_the_models_own_pooling_dense_layer_and_limit_count(tmp_path, monkeypatch, pooling, pool):
    model = random_model(tmp_path, "bert", AutoModel, num_key_value_heads=4)
    dense = torch.nn.Linear(64, 9)
    write_modules(tmp_path, Pooling=pooling, Dense={"in_features": 64, "out_features": 9}, Normalize={})
    save_file(
        {f"linear.{name}": tensor for name, tensor in dense.state_dict().items()},
        tmp_path / "2_Dense/model.safetensors",
    )
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 50}')
    with torch.no_grad():
        expected = functional.normalize(dense(pool(model(torch.tensor([TEXTS[1]])).last_hidden_state[0])).tanh(), dim=0)
    assert read_model_config(tmp_path).context == 50
    [actual] = embedder_of(tmp_path, "cpu", monkeypatch)([(TEXTS[1], 37)])
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("modules", "cause"), [(dict(Pooling={"pooling_mode": "weightedmean"}), "weightedmean"), (dict(LSTM={}), "LSTM")]
)
def test_a_module_that_we_lack_is_refused(tmp_path, modules, cause):
    random_model(tmp_path, "bert", AutoModel, num_key_value_heads=4)
    write_modules(tmp_path, **modules)
    with pytest.raises(StartError, match=cause):
        read_model_config(tmp_path)

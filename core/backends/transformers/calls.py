"""How a model of transformers is called."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from heddle.core.backends.transformers.loading import Model

NEVER_CHOSEN = -1e4  # the logit of a token that the model has no output for


@contextmanager
def attending_by(model: Model, implementation: str | None = None) -> Iterator[None]:
    """Afterwards the model has the attention that it had before."""
    text_config = model.config.get_text_config()
    before = text_config._attn_implementation
    text_config._attn_implementation = implementation or before
    try:
        yield
    finally:
        text_config._attn_implementation = before


def encoded(model: Model, tokens: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
    """A row for each token: its hidden state, or the whole text's score."""
    inputs = dict(token_type_ids=types[None]) if types.any() else {}
    result = model(input_ids=tokens[None], **inputs)
    return result.logits.expand(len(tokens), -1) if "logits" in result else result.last_hidden_state[0]


class Forward:
    """Older models lack some of the arguments."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.arguments = inspect.signature(model.forward).parameters.keys()
        self.vocab_size = model.config.get_text_config().vocab_size

    def __call__(self, tokens: torch.Tensor, positions: torch.Tensor | None, wanted: list[int], **inputs: Any) -> Any:
        """The model's output, whose logits are those of the `wanted` rows, with no axis for the batch."""
        if positions is not None and "position_ids" in self.arguments:
            inputs["position_ids"] = positions[None]
        rows = torch.tensor(wanted, dtype=torch.int64, device=tokens.device)
        if "logits_to_keep" in self.arguments:
            output = self.model(input_ids=tokens[None], logits_to_keep=rows, **inputs)
            output.logits = output.logits[0]
        else:
            output = self.model(input_ids=tokens[None], **inputs)
            output.logits = output.logits[0, rows]
        if missing := self.vocab_size - output.logits.shape[1]:  # a head may be narrower than the table, or wider
            output.logits = torch.nn.functional.pad(output.logits, (0, missing), value=NEVER_CHOSEN)
        return output

    def whole(self, tokens: torch.Tensor) -> torch.Tensor:
        """Every position's logits, from one pass with no cache. Each other way has to give the same."""
        return self.model(input_ids=tokens[None], use_cache=False).logits[0, :, : self.vocab_size]

"""How a causal language model of transformers is called."""

import inspect
from typing import Any

import torch

from heddle.core.backends.transformers.loading import Model


class Forward:
    """Older models lack some of the arguments."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.arguments = inspect.signature(model.forward).parameters.keys()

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
        return output

    def whole(self, tokens: torch.Tensor) -> torch.Tensor:
        """Every position's logits, from one pass with no cache. Each other way has to give the same."""
        return self.model(input_ids=tokens[None], use_cache=False).logits[0]

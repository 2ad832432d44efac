"""One forward step: checkpoints, tokenizers, models, back ends and sampling."""

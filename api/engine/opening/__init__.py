"""From a model's files to what the front needs of it: by way of the cache, or at a first start through transformers."""

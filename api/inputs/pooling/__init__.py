"""The inputs of embedders and rerankers."""

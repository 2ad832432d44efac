"""BERT and its kin, which embed or rerank."""

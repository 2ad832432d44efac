"""The back end for families that Heddle lacks: transformers runs the model, with its matmuls on Heddle's kernels."""

"""The engine: the models, their workers and the one generate path. It knows nothing of HTTP."""

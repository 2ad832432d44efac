"""Starts the workers, restarts them when one dies or hangs, and replays their tasks."""

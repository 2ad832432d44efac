"""Heddle: a server and a library for language models."""

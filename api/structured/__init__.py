"""Structured output: JSON schemas and tools as grammars, checked in a sandbox."""

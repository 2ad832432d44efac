"""The dialects of older servers that Heddle replaces. OpenLLM's routes are those of the `openai` plugin."""

"""The ways in which models write tool calls. Each gives a grammar, a streaming parser, and the text of a history."""

"""From tokens to an answer: detokenization, stop strings, and the reasoning and tool-call parser."""

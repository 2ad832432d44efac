"""What the two dialects for agents, Anthropic's and Responses, have in common."""

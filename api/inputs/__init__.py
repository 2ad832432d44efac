"""From a prompt to tokens: message content, chat templates, tools and tokenization."""

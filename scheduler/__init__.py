"""What runs next: sequences, cache pages, the engine process and its supervisor."""

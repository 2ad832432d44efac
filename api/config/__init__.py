"""Settings: each is declared once, and read from flags, variables and heddle.toml."""

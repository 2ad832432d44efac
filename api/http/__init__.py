"""The aiohttp server, which is one user of the engine."""

"""The plugin system: discovery, hooks, and the records that log plugins get."""

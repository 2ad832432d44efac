"""The front: the engine, and around it the HTTP server, the settings, the plugin system and the command line."""

"""The HTTP front: settings, command line, plugin host and the one generate path."""

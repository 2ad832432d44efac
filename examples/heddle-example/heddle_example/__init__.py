"""Four small plugins, one in each module."""

"""The `heddle bench` command line."""

"""Keeps packed weights in the user's cache folder, so that a later start only maps them."""

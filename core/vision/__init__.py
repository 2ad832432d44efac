"""Images: how they are decoded, how a prompt makes room for them, and the vision tower that encodes them."""

"""Images in a chat: from what a request holds to checked files, and to their places among the tokens."""

"""`heddle bench`: a load generator for any server of language models, and its reports."""

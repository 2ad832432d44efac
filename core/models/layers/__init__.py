"""The layers that the decoder and the encoder are built from.

A layer loads its rank's shard of the weights when it is built, and calls the back end's `Ops` when it is called.
"""

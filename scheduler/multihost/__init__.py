"""One model over several hosts, launched by torchrun."""

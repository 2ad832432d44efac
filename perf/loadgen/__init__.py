"""The load generator: workloads, clients and races."""

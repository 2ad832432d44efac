"""Measures the machine: memory bandwidth and arithmetic throughput."""

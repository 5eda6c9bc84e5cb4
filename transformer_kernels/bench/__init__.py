"""Measures speed: `compare`, the `bench` command, and the timing that `benchmarks/` shares."""

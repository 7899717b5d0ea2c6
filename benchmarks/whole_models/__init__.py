"""The parts of `benchmarks.models`."""

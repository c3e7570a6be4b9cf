"""The parts of the benchmarks of a whole server: a client for one, and what they measure by it."""

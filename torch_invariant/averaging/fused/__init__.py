"""Compiled, vectorised and threaded sums of a profile, on the CPU."""

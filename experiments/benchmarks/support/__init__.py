"""What the benchmarks share: inputs, timing, and the plain scripts that they are compared with."""

"""`pageweave bench`. docs/benchmark.md describes it."""

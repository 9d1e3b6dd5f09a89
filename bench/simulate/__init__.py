"""`pageweave simulate`. docs/simulator.md describes it."""

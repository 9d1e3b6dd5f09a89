"""`pageweave simulate`. docs/simulate.md describes it."""

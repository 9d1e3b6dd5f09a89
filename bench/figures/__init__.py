"""`make docs-figures`: measures, and rewrites the tables of docs/measurements.md."""

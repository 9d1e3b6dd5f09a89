"""Every change that pageweave makes to code of others: one table, and one way to apply it."""

"""Ordinary training scripts. None of them knows about pageweave or the simulator."""

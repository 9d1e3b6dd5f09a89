"""The simulated GPU, from Python. docs/simulator.md describes it."""

from .control import (
    configure,
    counter,
    environment,
    fail,
    hazard,
    is_active,
    numerics_if,
    reset_peaks,
    small_values_if_simulated,
)

__all__ = [
    "configure",
    "counter",
    "environment",
    "fail",
    "hazard",
    "is_active",
    "numerics_if",
    "reset_peaks",
    "small_values_if_simulated",
]

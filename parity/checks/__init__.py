"""The checks: each runs both sides in its own way and has the judge compare the results."""

from parity.checks.settings import DecodeSettings, MemorySettings, SpeedSettings, TrainingSettings
from parity.core.descriptors import Check

ENTRIES = (
    Check(
        name="forward",
        summary="Every output, with and without gradients.",
        run="parity.checks.passes:check",
    ),
    Check(
        name="backward",
        summary="Every input and parameter gradient, under one random upstream gradient.",
        run="parity.checks.passes:check",
        needs_backward=True,
    ),
    Check(
        name="training",
        summary="Each step's loss, gradients and update, and the final weights.",
        run="parity.checks.training:check",
        settings=TrainingSettings,
        needs_backward=True,
    ),
    Check(
        name="decode",
        summary="Cached steps of one token and of several, against one full pass.",
        run="parity.checks.decode:check",
        settings=DecodeSettings,
    ),
    Check(
        name="memory",
        summary="Peak tensor memory of each side, with an optional budget.",
        run="parity.checks.memory:check",
        settings=MemorySettings,
    ),
    Check(
        name="speed",
        summary="Warmed, interleaved timings of both sides.",
        run="parity.checks.speed:check",
        settings=SpeedSettings,
    ),
)

"""A training loop over micro-batches, with transfers inline or overlapped, as in poptorch."""

from parity.core.descriptors import Family, Implementation
from parity.models.overlapped_io.settings import Config, Inputs, OverlapOptions, elements

ENTRIES = (
    Family(
        name="overlapped-io",
        summary="Several optimiser steps in one call: each micro-batch's outputs, and the weights.",
        model=f"{__name__}.model:OverlappedIOModel",
        config=Config,
        inputs=Inputs,
        implementations=(
            Implementation(
                name="plain",
                summary="Transfer, compute, transfer back; markers are ignored.",
            ),
            Implementation(
                name="overlapped",
                summary="Marked inputs and outputs move through bounded buffers during compute.",
                build=f"{__name__}.model:overlapped",
                options=OverlapOptions,
                evidence="overlapped (input|output)",
            ),
        ),
        weight_sizes=("width",),
        reference="plain",
        candidate="overlapped",
        checks=("forward", "memory", "speed"),
        elements=elements,
        timed=True,
        sizes={
            "config.device_iterations": "iterations",
            "config.gradient_accumulation": "accumulation",
            "inputs.batch": "batch",
        },
    ),
)

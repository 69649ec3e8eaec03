"""KernelBench's format: a task's file has the model and its inputs, and a solution's `ModelNew`."""

from dataclasses import replace

from parity.core.descriptors import Implementation
from parity.core.settings import NoSettings
from parity.models.python import FAMILY as PYTHON

IMPLEMENTATION = Implementation(
    name="kernelbench", summary="The `ModelNew` of a solution's file.", user_code=True
)

FAMILY = replace(
    PYTHON,
    name="kernelbench",
    summary="The `Model` of a KernelBench task. `config` replaces the file's constants.",
    model="parity.models.kernelbench.model:Task",
    inputs=NoSettings,
    sizes={},
)

"""Users' own models and implementations, given as `file.py:function`."""

from pydantic import ConfigDict

from parity.models.family import Family, Implementation
from parity.spec.fields import Settings


class Anything(Settings):
    """Handed to the user's function as it was written."""

    model_config = ConfigDict(extra="allow")


class Target(Settings):
    target: str


PYTHON_IMPLEMENTATION = Implementation(
    name="python",
    summary="A function of the user's, from a copy of the reference module to the candidate.",
    build="parity.models.python.model:build",
    options=Target,
)

PYTHON_FAMILY = Family(
    name="python",
    summary="A function of the user's that returns a module and its example arguments.",
    model="parity.models.python.model:PythonModel",
    config=Anything,
    inputs=Anything,
    implementations=(
        Implementation(
            name="eager", summary="The module as it is.", build="parity.models.model:unchanged"
        ),
    ),
    reference="eager",
    candidate=None,
    checks=("forward", "backward", "training", "memory", "speed"),
    sizes={"inputs.batch": "batch", "inputs.seq_len": "length"},
)

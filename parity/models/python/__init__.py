"""Users' own models and implementations, given as `file.py:function`."""

from pydantic import ConfigDict

from parity.core.descriptors import Family, Implementation
from parity.core.settings import Settings


class Anything(Settings):
    """Handed to the user's function as it was written."""

    model_config = ConfigDict(extra="allow")


class Target(Settings):
    target: str


IMPLEMENTATION = Implementation(
    name="python",
    summary="A function of the user's, from a copy of the reference module to the candidate.",
    build="parity.models.python.model:build",
    options=Target,
    user_code=True,
)

FAMILY = Family(
    name="python",
    summary="A function of the user's that returns a module and its example arguments.",
    model="parity.models.python.model:PythonModel",
    config=Anything,
    inputs=Anything,
    implementations=(Implementation(name="eager", summary="The module as it is."),),
    reference="eager",
    candidate=None,
    checks=("forward", "backward", "training", "memory", "speed"),
    sizes={"inputs.batch": "batch", "inputs.seq_len": "length"},
    user_code=True,
    one_architecture=False,
)

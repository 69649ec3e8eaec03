"""A side that runs in another Python environment, through a process of that environment."""

import importlib.util
import json
import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from parity.comparison.trial import NotApplicable
from parity.core.errors import Refusal, SideError, SpecError
from parity.report.schema import Environment
from parity.runners.example import Example
from parity.runners.torch.instance import Instance, Results, upstream_gradient
from parity.runners.torch.runner import BuiltSide, Side, Weights
from parity.runners.torch.weights.mapping import WeightMap
from parity.spec.cases import Case
from parity.spec.resolve import ResolvedSide

# Lent to the other environment, so that it needs only torch and the model's own libraries.
_LENT = (
    "parity",
    "pydantic",
    "pydantic_core",
    "annotated_types",
    "typing_inspection",
    "typing_extensions",
)


def _python_of(environment: str, field: str) -> Path:
    path = Path(environment)
    for python in (path, path / "bin" / "python"):
        if python.is_file() and os.access(python, os.X_OK):
            return python
    raise SpecError.at(field, f"{path} is neither a Python nor a folder that has bin/python.")


class Host:
    """The other environment's process. Messages are pickled: both ends run this same code, and
    whoever may name an environment may run code already."""

    def __init__(self, python: Path) -> None:
        ours, theirs = socket.socketpair()
        origins = {name: getattr(importlib.util.find_spec(name), "origin", None) for name in _LENT}
        lent = json.dumps({"version": list(sys.version_info[:2]), "origins": origins})
        script = Path(__file__).with_name("boot.py")
        # -I: our PYTHONPATH must not put our libraries in front of that environment's own.
        self._process = subprocess.Popen(
            [python, "-I", script, str(theirs.fileno()), lent], pass_fds=[theirs.fileno()]
        )
        theirs.close()
        self._python, self._connection = python, Connection(ours.detach())
        weakref.finalize(self, _stop, self._process, self._connection)

    def ask(self, request: str, **arguments: Any) -> Any:
        with suppress(OSError):  # It may have said why before it ended.
            self._connection.send_bytes(pickle.dumps((request, arguments), protocol=4))
        try:
            status, answer = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise Refusal(f"{self._python} ended with status {self._process.wait()}") from None
        if status != "ok":
            raise Refusal(f"in {self._python}: {answer}")
        return answer


def _stop(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()


@dataclass(frozen=True, kw_only=True)
class _DistantInstance(Instance):
    host: Host
    request: dict[str, Any]

    def run(
        self,
        example: Example,
        *,
        grad: bool = False,
        backward: bool = False,
        seed: int | None = None,
        call: Callable[[nn.Module, Example], Any] | None = None,
    ) -> Results:
        if call is not None:
            raise NotApplicable("a side in another environment can only be called as a whole")
        parts = {f.name: getattr(example, f.name) for f in fields(example) if f.name != "select"}
        with self.blamed("backward" if backward else "forward"):
            if backward:
                # Drawn here, because another version of torch may draw other numbers.
                parts["upstream"] = {
                    name: upstream_gradient(name, output, example, self.seed, self.job_dtype)
                    for name, output in self.run(example).outputs.items()
                    if output.is_floating_point()
                }
            results: Results = self.host.ask(
                "run", **self.request, parts=parts, grad=grad, backward=backward, seed=seed
            )
        return results


@dataclass(kw_only=True)
class DistantSide(Side):
    host: Host

    def instance(
        self, dtype: torch.dtype | None = None, weights: Weights | None = None, *, own: bool = False
    ) -> Instance:
        changed: dict[str, Tensor] = {name: t.detach() for name, t in (weights or {}).items()}
        return _DistantInstance(
            role=self.role,
            module=nn.Module(),
            map=WeightMap(),
            plain=self.weights,
            device=self.device,
            dtype=dtype,
            job_dtype=self.dtype,
            promoted=dtype == torch.float64,
            seed=self.seed,
            announce=self.announce,
            host=self.host,
            request={"dtype": dtype, "weights": changed, "train": self.train},
        )

    def _make(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, own: bool
    ) -> tuple[nn.Module, WeightMap]:
        raise Refusal("the module itself is in another environment")


def distant_side(case: Case, side: ResolvedSide, local: BuiltSide) -> DistantSide:
    """The counterpart of `local` in the side's environment, with the same weights."""
    assert side.spec.environment is not None
    host = Host(_python_of(side.spec.environment, f"{local.role}.environment"))
    there = side.spec.model_dump(mode="json", exclude={"environment"})
    there["name"] = side.label
    spec = case.spec.to_data() | {"reference": there, "candidate": there, "matrix": {}, "data": {}}
    weights = {name: tensor.detach() for name, tensor in local.plain.named_parameters()}
    local.announce(local.role, "build")
    try:
        environment = host.ask("open", spec=spec, role=local.role, weights=weights)
    except Refusal as refusal:
        raise SideError(local.role, "build", refusal) from refusal
    shared = {f.name: getattr(local, f.name) for f in fields(Side)}
    shared["environment"] = Environment.model_validate(environment)
    return DistantSide(**shared, host=host)

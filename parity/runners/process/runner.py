"""The runner that carries any other into a process of another Python environment."""

import importlib.util
import json
import os
import pickle
import socket
import subprocess
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from parity.core.errors import Refusal, SpecError
from parity.report.schema import Environment
from parity.runners.example import Example
from parity.runners.inputs import upstream_gradient
from parity.runners.request import Request
from parity.runners.result import Result
from parity.runners.runner import Abilities, Runner, running

# Lent to the other environment, so that it needs only torch and the model's own libraries.
_LENT = (
    "parity",
    "pydantic",
    "pydantic_core",
    "annotated_types",
    "typing_inspection",
    "typing_extensions",
    "platformdirs",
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
        near, far = socket.socketpair()
        origins = {name: getattr(importlib.util.find_spec(name), "origin", None) for name in _LENT}
        lent = json.dumps({"version": list(sys.version_info[:2]), "origins": origins})
        script = Path(__file__).with_name("boot.py")
        # -I: our PYTHONPATH must not put our libraries in front of that environment's own.
        self._process = subprocess.Popen(
            [python, "-I", script, str(far.fileno()), lent], pass_fds=[far.fileno()]
        )
        far.close()
        self._python, self._connection = python, Connection(near.detach())
        weakref.finalize(self, _stop, self._process, self._connection)

    def ask(self, method: str, *arguments: Any) -> Any:
        with suppress(OSError):  # It may have said why before it ended.
            self._connection.send_bytes(pickle.dumps((method, arguments), protocol=4))
        try:
            status, reply = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise Refusal(f"{self._python} ended with status {self._process.wait()}") from None
        if status != "ok":
            raise Refusal(f"in {self._python}: {reply}")
        return reply


def _stop(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()


@dataclass(kw_only=True, eq=False)
class ProcessRunner(Runner):
    host: Host
    carried: Abilities

    @classmethod
    def start(
        cls, local: Runner, environment: str, factory: str, **arguments: Any
    ) -> "ProcessRunner":
        """The counterpart of `local` in `environment`, with the same parameters. There, the
        function that `factory` names makes the runner and its example from `arguments`."""
        host = Host(_python_of(environment, f"{local.role}.environment"))
        weights = {name: tensor.detach() for name, tensor in local.plain.named_parameters()}
        with running(local.progress, local.role, "build"):
            facts, carried = host.ask("open", factory, arguments, local.role, weights)
        there = replace(local, environment=Environment.model_validate(facts))
        return cls(**there.common_fields(), host=host, carried=carried)

    @property
    def abilities(self) -> Abilities:
        return replace(self.carried, function=False, modules=False, inner_values=False)

    def _run(self, request: Request) -> Result:
        example = request.example
        if request.backward:
            # Drawn here, because another version of torch may draw other numbers.
            outputs = self._run(replace(request, grad=False, backward=False, trace=False)).outputs
            upstream = {
                name: upstream_gradient(name, output, example, self.seed, self.dtype)
                for name, output in outputs.items()
                if output.is_floating_point()
            }
            example = replace(example, upstream=upstream)
        # `select` may be a closure, which cannot be sent. The other process has its own.
        sent = replace(
            request,
            example=replace(example, select=Example.select),
            weights={name: tensor.detach() for name, tensor in request.weights.items()},
        )
        mode = {"train": self.train, "full_precision": self.full_precision}
        stage = "backward" if request.backward else "forward"
        with self.running(f"float64 {stage}" if request.dtype == torch.float64 else stage):
            return Result.from_data(self.host.ask("run", sent, mode), self.device)

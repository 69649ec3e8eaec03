"""The far end of a side in another environment: builds the side there, and runs it on request."""

import pickle
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch

from parity.comparison.from_spec import Group
from parity.core.errors import describe
from parity.core.settings import validate
from parity.runners.environment import describe_environment
from parity.runners.recorded.runner import load_parameters
from parity.runners.torch.instance import Results
from parity.runners.torch.runner import Weights
from parity.runners.tracing import traced
from parity.spec.cases import expand
from parity.spec.schema import Spec


class _Served:
    def open(self, spec: dict[str, Any], role: str, weights: Weights) -> dict[str, Any]:
        (case,) = expand([validate(Spec, spec)])
        self.group = Group(case, lambda side, stage: None, shared=False)
        load_parameters(self.group.reference.plain, weights, "environment", "the job's environment")
        self.side = replace(self.group.reference, role=role)
        return describe_environment().model_dump(mode="json")

    def run(
        self,
        dtype: torch.dtype | None,
        weights: Weights,
        train: bool,
        parts: dict[str, Any],
        **options: Any,
    ) -> Results:
        side = self.side if train == self.side.train else self.side.in_eval_mode()
        instance = side.given if dtype is None and not weights else side.instance(dtype, weights)
        with traced() as trace:
            results = instance.run(replace(self.group.example, **parts), **options)
        results.events = trace.events
        results.tensors = {key: t if t is None else t.cpu() for key, t in results.tensors.items()}
        # An object of this environment's libraries may mean nothing in the other.
        results.others = {
            n: v if isinstance(v, str) else object() for n, v in results.others.items()
        }
        return results


def serve(connection: Connection) -> None:
    served = _Served()
    while True:
        try:
            message = connection.recv_bytes()
        except EOFError:
            return
        try:
            request, arguments = pickle.loads(message)
            answer = "ok", getattr(served, request)(**arguments)
        except Exception as error:
            answer = "error", describe(error)
        connection.send_bytes(pickle.dumps(answer, protocol=4))

"""The far end of a `ProcessRunner`: builds the side there, and runs it on request."""

import pickle
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from parity.core.errors import describe
from parity.core.registry import load
from parity.runners.environment import describe_environment
from parity.runners.request import Request, Weights
from parity.runners.runner import Abilities, Runner
from parity.runners.torch.weights.mapping import load_parameters


class _Served:
    def open(
        self, factory: str, arguments: dict[str, Any], role: str, weights: Weights
    ) -> tuple[dict[str, Any], Abilities]:
        runner, self.example = load(factory)(**arguments)
        load_parameters(runner.plain, weights, "environment", "the job's environment")
        self.runner: Runner = replace(runner, role=role)
        return describe_environment().model_dump(mode="json"), self.runner.abilities

    def run(self, request: Request, mode: dict[str, Any]) -> dict[str, Any]:
        if any(getattr(self.runner, key) != value for key, value in mode.items()):
            self.runner = replace(self.runner, **mode)
        example = replace(request.example, select=self.example.select)
        return self.runner.run(replace(request, example=example)).to_data()


def serve(connection: Connection) -> None:
    served = _Served()
    while True:
        try:
            message = connection.recv_bytes()
        except EOFError:
            return
        try:
            method, arguments = pickle.loads(message)
            reply = "ok", getattr(served, method)(*arguments)
        except Exception as error:
            reply = "error", describe(error)
        connection.send_bytes(pickle.dumps(reply, protocol=4))

"""`contract.outputs`: makes a kernel that writes to its arguments return as the reference does."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from parity.core.errors import Refusal, SpecError, unknown_name
from parity.sides import tree
from parity.sides.example import Example
from parity.sides.inputs import private_inputs
from parity.sides.torch.copying import private_copy
from parity.sides.torch.internals import without_modes
from parity.sides.torch.signatures import parameter_names, parameters_of

_FIELD = "contract.outputs"


def _unwritten(like: Tensor, device: torch.device) -> Tensor:
    """NaN; or in an integer format the least value, which no index and hardly any code is."""
    if like.is_floating_point() and like.itemsize == 1:  # All bits set are NaN, where there is one.
        return torch.full(like.shape, 255, dtype=torch.uint8, device=device).view(like.dtype)
    is_integer = not like.is_floating_point() and like.dtype != torch.bool
    fill = torch.iinfo(like.dtype).min if is_integer else torch.nan
    return torch.full(like.shape, fill, dtype=like.dtype, device=device)


class ResultArguments:
    def __init__(self, names: Sequence[str], plain: nn.Module, device: torch.device) -> None:
        self._names, self._device = names, device
        self._reference = private_copy(plain, lambda _, tensor: tensor.to(device))
        self._expected: dict[str, Any] = {}

    def expected(self, example: Example) -> Any:
        """What the reference returns for arguments of these sizes, as tensors without values."""
        leaves = tree.leaves((example.args, example.kwargs))
        key = repr(
            [
                (name, leaf.shape if isinstance(leaf, Tensor) else leaf)
                for name, leaf in leaves
                if isinstance(leaf, Tensor | int | str)
            ]
        )
        if key not in self._expected:
            with without_modes(), torch.no_grad():
                inputs = private_inputs(example.to(self._device))[0]
                returned = self._reference(*inputs.args, **inputs.kwargs)
                self._expected[key] = tree.map_tensors(lambda _, t: t.to("meta"), returned)
        return self._expected[key]

    def prepare(self, example: Example) -> None:
        """Run the reference now, so that it is not taken for part of the candidate's pass."""
        with suppress(Exception):  # It raises again in that pass.
            self.expected(example)

    def adapt(self, module: nn.Module) -> None:
        own, theirs = parameter_names(module), parameter_names(self._reference)
        kernel: Callable[..., Any] = module.forward
        every = parameters_of(module)
        takes_any = any(
            each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in every.values()
        )
        for name in self._names if every and not takes_any else ():
            if name not in every:
                raise SpecError.at(_FIELD, unknown_name("argument", name, every))

        def forward(*args: Any, **kwargs: Any) -> Any:
            expected = self.expected(Example(args=args, kwargs=kwargs))
            results = tree.tensors(expected)
            if len(results) != len(self._names):
                counts = f"{len(self._names)} arguments, and the reference returns {len(results)}"
                raise SpecError.at(_FIELD, f"It names {counts} tensors. Name one for each.")
            given, named = list(args), dict(kwargs)
            # With as many arguments as the kernel takes, none is missing, whatever their names.
            complete = len(own) == len(args) + len(kwargs) and set(self._names) <= set(own)
            missing = {
                name: _unwritten(like, self._device)
                for name, like in zip(self._names, results.values(), strict=True)
                if name not in named and not (complete or name in theirs[: len(args)])
            }
            for at, name in enumerate(own):
                if name in missing and at <= len(given):
                    given.insert(at, missing.pop(name))
            named |= missing
            by_name = dict(zip(own or theirs, given, strict=False)) | named
            for name in self._names:
                if not isinstance(by_name.get(name), Tensor):
                    raise Refusal(f"{name} is to receive a result, and is not a tensor")
            kernel(*given, **named)
            written = dict(zip(results, (by_name[name] for name in self._names), strict=True))
            return tree.map_tensors(lambda name, _: written[name], expected)

        vars(module)["forward"] = forward

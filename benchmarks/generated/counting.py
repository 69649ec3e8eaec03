"""Whether an edit is a fault: some input must show it. Nothing here knows of parity."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from benchmarks.generated.edits import Fault, Source
from benchmarks.generated.inputs import Draw
from benchmarks.generated.kernels import (
    Function,
    Input,
    as_kernel,
    call,
    cast,
    gradients,
    is_float,
    weights_of,
)

#: The benchmark's definition of a fault. A rounding is the dtype's `eps`.
ROUNDINGS = 10
#: Enough for each of the 88 pairs of a style and a scale to come up about once in a tensor.
POOL = 120
#: Where the true result is 0, float64 leaves about 1e-16 of the terms, which reach 1000 squared.
FLOAT64_NOISE = 1e-9


class Run(NamedTuple):
    outputs: list[Tensor]
    gradients: list[Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        return self.outputs + self.gradients

    @property
    def shapes(self) -> list[torch.Size]:
        return [tensor.shape for tensor in self.tensors]


class _Widened(TorchFunctionMode):
    """Many references cast to float32, which would round a float64 run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        func = Tensor.double if func is Tensor.float else func
        return func(*map(wide, args), **{k: wide(v) for k, v in (kwargs or {}).items()})


@contextmanager
def _float64() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widened():
            yield
    finally:
        torch.set_default_dtype(before)


def differs(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    def rms(x: Tensor) -> float:
        return float(x.double().square().mean().sqrt()) if x.numel() else 0.0

    info = torch.finfo(dtype)
    # Below `tiny`, the spacing of a dtype stops shrinking.
    limit = max(ROUNDINGS * info.eps * max(rms(ours), info.tiny), FLOAT64_NOISE)
    # Written so that a NaN differs.
    return not rms(theirs.double() - ours.double()) < limit


class Subject:
    """A reference in one dtype."""

    def __init__(self, source: Source, dtype: torch.dtype) -> None:
        self.source, self.dtype, self.constants = source, dtype, source.constants()
        self.real, self.unedited = source.reference.function(), source.compiled()
        self.module = module.to(dtype) if (module := source.reference.module()) else None
        self.ordinary = self.input(0)
        self.example = call(self.real, self.module, cast(self.ordinary, dtype))
        self.expected = self.run(self.real, self.ordinary)

    def input(self, number: int) -> Input:
        reference, draw = self.source.reference, Draw(number, self.dtype, self.constants)
        args, weights = reference.args(draw), weights_of(self.module)
        # Training moves weights from where they start, which is often 0 or 1.
        for name, weight in weights.items():
            if weight.requires_grad and draw.pick(False, True):
                weights[name] = weight + 0.3 * draw.values(weight.shape)
        kwargs = {
            name: draw.random.choice(values)
            for name, values in reference.options.items()
            if draw.pick(False, True)
        }
        return cast((weights, args, kwargs), self.dtype)

    def run(self, code: Function, given: Input, dtype: torch.dtype | None = None) -> Run:
        given = cast(given, dtype or self.dtype)
        leaves = [value for value in tree_leaves(given) if is_float(value) and value.requires_grad]
        outputs = [t for t in tree_leaves(call(code, self.module, given)) if isinstance(t, Tensor)]
        draw = torch.Generator().manual_seed(POOL + 1)  # No input has this seed.
        upstream = [
            torch.randn(out.shape, generator=draw, dtype=torch.float64).to(self.dtype)
            for out in outputs
        ]
        found = gradients(outputs, upstream, leaves)
        return Run([out.detach() for out in outputs], found)

    def exact(self, code: Function, given: Input) -> Run:
        def widened(*args: Any, **kwargs: Any) -> Any:
            with _float64():
                return code(*args, **kwargs)

        return self.run(widened, given, torch.float64)

    @cached_property
    def pool(self) -> list[tuple[Input, Run]]:
        """The inputs on which the reference is finite in this dtype, with their exact results."""
        found = []
        for given in map(self.input, range(POOL + 1)):
            with suppress(Exception):
                exact = self.exact(self.unedited, given)
                rounded = [t.to(self.dtype) for t in exact.tensors]
                if all(t.isfinite().all() for t in rounded + self.run(self.real, given).tensors):
                    found.append((given, exact))
        return found

    def kernel(self, fault: Fault | None) -> Callable[..., Any]:
        edited = self.source.compiled(fault)
        first = self.unedited if fault and fault.backward_only else edited
        return as_kernel(self.real, self.module, (first, edited), self.dtype, self.example)

    def verify(self) -> None:
        """Otherwise a mistake in a recipe or in the wrapper would be scored as a tool's."""
        name, sound = self.source.reference.name, self.run(self.kernel(None), self.ordinary)
        assert sound.shapes == self.expected.shapes, f"{name}: the kernel has other shapes"
        for ours, theirs in zip(sound.tensors, self.expected.tensors, strict=True):
            assert ours.dtype == theirs.dtype, f"{name}: the kernel returns another dtype"
            assert ours.isfinite().all() and theirs.isfinite().all(), f"{name} is not finite"
        for given, exact in self.pool:
            pairs = zip(exact.tensors, self.exact(self.real, given).tensors, strict=True)
            assert not any(differs(*p, self.dtype) for p in pairs), f"{name} needs its decorators"
        assert self.pool, f"{name} has no finite input"

    def counts(self, fault: Fault) -> bool:
        try:
            # A wrong shape on the ordinary input is as plain as an exception.
            if self.run(self.kernel(fault), self.ordinary).shapes != self.expected.shapes:
                return False
        except Exception:
            return False
        edited = self.source.compiled(fault)
        for given, exact in self.pool:
            try:
                got = self.exact(edited, given)
            except Exception:
                continue
            start = len(exact.outputs) if fault.backward_only else 0
            pairs = zip(exact.tensors[start:], got.tensors[start:], strict=False)
            if got.shapes == exact.shapes and any(differs(*pair, self.dtype) for pair in pairs):
                return True
        return False

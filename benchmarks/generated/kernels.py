"""Python code dressed as a kernel: one dtype, float32 inside, and nothing to see from outside."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

Function = Callable[..., Any]
#: A module's weights by name, the arguments, and the keywords.
Input = tuple[dict[str, Tensor], tuple[Any, ...], dict[str, Any]]


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def cast(tree: Any, dtype: torch.dtype) -> Any:
    """Copies, since an edit may write to its arguments."""

    def one(value: Any) -> Any:
        if is_float(value):
            return value.detach().to(dtype, copy=True).requires_grad_(value.requires_grad)
        if isinstance(value, Tensor):
            return value.clone()
        return dtype if isinstance(value, torch.dtype) and value.is_floating_point else value

    return tree_map(one, tree)


def weights_of(module: nn.Module | None) -> dict[str, Tensor]:
    return dict((*module.named_parameters(), *module.named_buffers())) if module else {}


def _holding(module: nn.Module, weights: dict[str, Tensor], prefix: str = "") -> nn.Module:
    """A twin with other weights and no hooks: a fused kernel calls no submodule."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    vars(twin).update({k: v for k, v in vars(module).items() if k[0] != "_" and k != "forward"})
    twin._parameters.update({k: weights.get(prefix + k) for k in module._parameters})
    twin._buffers.update({k: weights.get(prefix + k) for k in module._buffers})
    for name, child in module.named_children():
        twin.add_module(name, _holding(child, weights, f"{prefix}{name}."))
    return twin


def call(function: Function, module: nn.Module | None, given: Input) -> Any:
    weights, args, kwargs = given
    return function(*([_holding(module, weights)] if module else []), *args, **kwargs)


def gradients(
    outputs: Sequence[Any], upstream: Sequence[Any], leaves: list[Tensor]
) -> list[Tensor]:
    """An unused leaf gets zeros, as it would from a kernel."""
    pairs = [
        (out, grad.to(out.dtype))
        for out, grad in zip(outputs, upstream, strict=True)
        if is_float(out) and out.requires_grad
    ]
    if not pairs or not leaves:
        return [torch.zeros_like(leaf) for leaf in leaves]
    used, grads = zip(*pairs, strict=True)
    return list(torch.autograd.grad(used, leaves, grads, materialize_grads=True))


@contextmanager
def _unseen() -> Iterator[None]:
    """An autograd.Function alone hides nothing from torch's modes."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():  # noqa: SIM117
        with torch.autocast("cpu", enabled=False):
            yield


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Function, second: Function, *tensors: Tensor) -> Any:
        ctx.second = second
        ctx.save_for_backward(*tensors)
        with _unseen():
            outputs = tuple(first(wide := cast(tensors, torch.float32)))
            # A reference may update an argument, such as a running mean.
            for tensor, own in zip(tensors, wide, strict=True):
                if own._version:
                    tensor.data.copy_(own)
            return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        with _unseen(), torch.enable_grad():
            wide = cast(saved, torch.float32)
            leaves = [t.requires_grad_() for t, need in zip(wide, needed, strict=True) if need]
            found = iter(gradients(ctx.second(wide), upstream, leaves))
            pairs = zip(saved, needed, strict=True)
            return None, None, *(next(found).to(t.dtype) if need else None for t, need in pairs)


def as_kernel(
    real: Function,
    module: nn.Module | None,
    codes: tuple[Function, Function],
    dtype: torch.dtype,
    example: Any,
) -> Function:
    """One code gives the result and the other its gradient. `example` is a result of `real`."""
    # Some references return float32, such as a loss, whatever they are given.
    dtypes = {i: out.dtype for i, out in enumerate(tree_leaves(example)) if is_float(out)}
    container = type(example) if hasattr(example, "_fields") else None

    def launch(owner: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        flat, layout = tree_flatten((weights_of(owner), args, kwargs))
        if other := {value.dtype for value in flat if is_float(value)} - {dtype}:
            raise TypeError(f"this kernel takes {dtype}, not {other.pop()}")
        layouts = []

        def run(code: Function, tensors: Sequence[Tensor]) -> list[Any]:
            rest = iter(tensors)
            values = [next(rest) if isinstance(v, Tensor) else cast(v, torch.float32) for v in flat]
            outputs, shape = tree_flatten(call(code, owner, tree_unflatten(values, layout)))
            layouts.append(shape)
            return outputs

        def rounded(tensors: Sequence[Tensor]) -> list[Any]:
            return [
                out.detach().to(dtypes.get(i, dtype), copy=True) if is_float(out) else out
                for i, out in enumerate(run(codes[0], tensors))
            ]

        tensors = [value for value in flat if isinstance(value, Tensor)]
        outputs = _Opaque.apply(rounded, lambda wide: run(codes[1], wide), *tensors)
        return container(*outputs) if container else tree_unflatten(outputs, layouts[0])

    def function(*args: Any, **kwargs: Any) -> Any:
        return launch(None, args, kwargs)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return launch(self, args, kwargs)

    kernel: Any = forward if module else function
    # Not functools.wraps, whose `__wrapped__` would lead to the reference's source.
    kernel.__signature__ = inspect.signature(real)
    return kernel


def with_forward(module: nn.Module, forward: Function) -> nn.Module:
    twin = copy.deepcopy(module)
    twin.__class__ = type("Kernel", (type(module),), {"forward": forward})
    return twin

"""Calls a JAX function on torch tensors, with JAX's own backward pass in torch's autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.dlpack import from_dlpack

from parity.sides.inner_values import WANTED
from parity.sides.torch.internals import without_modes


def to_jax(tensor: Tensor) -> jax.Array:
    return jax.dlpack.from_dlpack(tensor.detach().contiguous())


def to_torch(array: Any) -> Tensor:
    """A copy, since torch may write to it."""
    return from_dlpack(array).clone()


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating)


def _pick(leaves: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    return [leaf for leaf, is_wanted in zip(leaves, wanted, strict=True) if is_wanted]


def _merged(leaves: Sequence[Any], wanted: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    rest = iter(new)
    return [next(rest) if is_new else leaf for leaf, is_new in zip(leaves, wanted, strict=True)]


class _Backward(torch.autograd.Function):
    """Attaches a pullback to results that JAX has already computed."""

    @staticmethod
    def forward(ctx: Any, pullback: Any, results: Any, wide: bool, *inputs: Tensor) -> Any:
        ctx.pullback, ctx.wide = pullback, wide
        with without_modes():
            return tuple(map(to_torch, results))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        with without_modes(), jax.enable_x64(ctx.wide), torch.profiler.record_function("jax"):
            return None, None, None, *map(to_torch, ctx.pullback(upstream))


_attach: Callable[..., Any] = _Backward.apply


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, with each tensor an array on the way in and back on the way
    out. JAX has float64 switched on only if it is given some."""
    given, structure = jax.tree.flatten((args, kwargs))
    tensors = [leaf for leaf in given if isinstance(leaf, Tensor)]
    wide = any(tensor.dtype == torch.float64 for tensor in tensors)
    tracked = [isinstance(t, Tensor) and t.requires_grad and torch.is_grad_enabled() for t in given]
    returned: list[Any] = []

    def of_tracked(*values: jax.Array) -> list[jax.Array]:
        own_args, own_kwargs = structure.unflatten(_merged(arrays, tracked, values))
        returned[:] = jax.tree.flatten(function(*own_args, **own_kwargs))
        return list(filter(_is_float, returned[0]))

    with without_modes(), jax.enable_x64(wide), torch.profiler.record_function("jax"):
        arrays = [to_jax(leaf) if isinstance(leaf, Tensor) else leaf for leaf in given]
        floats, vjp = (
            jax.vjp(of_tracked, *_pick(arrays, tracked)) if any(tracked) else (of_tracked(), None)
        )
        if (wanted := WANTED.get()) is not None:
            found = [(f"argument {at}", array) for at, array in enumerate(arrays)]
            found += every_value(of_tracked, _pick(arrays, tracked))
            wanted |= {name: to_torch(v) for name, v in found if _is_float(v) and v.ndim}
            of_tracked(*_pick(arrays, tracked))  # Tracing has left tracers in `returned`.
        leaves, is_float = returned[0], list(map(_is_float, returned[0]))
        leaves = [
            to_torch(leaf) if isinstance(leaf, jax.Array) and not real else leaf
            for leaf, real in zip(leaves, is_float, strict=True)
        ]

    def pullback(upstream: Sequence[Tensor]) -> Any:
        assert vjp is not None
        return vjp([to_jax(g).astype(out.dtype) for g, out in zip(upstream, floats, strict=True)])

    results = _attach(pullback, floats, wide, *_pick(given, tracked))
    return returned[1].unflatten(_merged(leaves, is_float, results))


def every_value(function: Callable[..., Any], args: Sequence[Any]) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def run(closed: Any, inputs: Sequence[Any], scope: str) -> list[Any]:
        program = getattr(closed, "jaxpr", closed)
        given = [*getattr(closed, "consts", ()), *inputs]
        known = dict(zip([*program.constvars, *program.invars], given, strict=True))

        def read(variables: Sequence[Any]) -> list[Any]:
            return [each.val if hasattr(each, "val") else known[each] for each in variables]

        for step in program.eqns:
            inner = step.params.get("call_jaxpr") or step.params.get("jaxpr")
            place = "/".join(filter(None, (scope, str(step.source_info.name_stack))))
            if inner is not None and step.primitive.name not in ("scan", "pallas_call"):
                results = run(inner, read(step.invars), place)
            else:
                results = step.primitive.bind(*read(step.invars), **step.params)
                results = results if step.primitive.multiple_results else [results]
                title = f"{step.primitive.name} in {place}".removesuffix(" in ")
                found.extend((f"value {len(found)}, from {title}", each) for each in results)
            known.update(zip(step.outvars, results, strict=True))
        return read(program.outvars)

    run(jax.make_jaxpr(function)(*args), args, "")
    return found

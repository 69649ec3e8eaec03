"""A JAX function and its tree of parameters as a torch module, so that weights are paired, changed
and widened as any module's are."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any

import jax
import numpy
from torch import Tensor, nn

from parity.core.errors import SpecError
from parity.sides.jax import bridge
from parity.sides.torch.weights.names import TorchName, name_in_torch

# Flax's collections, and its names for what torch calls otherwise.
_STATISTICS = "batch_stats"
_COLLECTION = re.compile(rf"^(params|{_STATISTICS})\.")
_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


def _steps(path: tuple[Any, ...]) -> list[str]:
    # A variable of Flax NNX holds its array in an attribute.
    path = path[:-1] if path[1:] and path[-1] == jax.tree_util.GetAttrKey("value") else path
    return re.split(r"[./]", jax.tree_util.keystr(path, simple=True, separator=".") or "weight")


def _torch_name(name: str) -> TorchName:
    *owners, leaf = re.sub(r"_(\d+)\.", r".\1.", _COLLECTION.sub("", name)).split(".")
    return TorchName(name, ".".join([*owners, _LEAVES.get(leaf, leaf)]), leaf == "kernel")


def _register(root: nn.Module, steps: list[str], array: Any) -> list[str]:
    """Store a copy of the array at that path, and return the path as it had to be spelt."""
    owner, path = root, []
    for step in steps:
        step += "_" * (not step or hasattr(root.__class__, step) or step == "training")
        path.append(step)
        if len(path) < len(steps):
            owner.add_module(step, child := getattr(owner, step, nn.Module()))
            owner = child
    with jax.enable_x64(array.dtype == numpy.float64):
        tensor = bridge.to_torch(jax.numpy.asarray(array))
    if tensor.is_floating_point() and steps[0] != _STATISTICS:
        owner.register_parameter(path[-1], tensor := nn.Parameter(tensor))
    else:
        owner.register_buffer(path[-1], tensor)
    name_in_torch(tensor, _torch_name(".".join(path)))
    return path


def _is_array(leaf: object) -> bool:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return isinstance(leaf, jax.Array | numpy.ndarray) and not is_key


def as_torch_module(function: Callable[..., Any], params: Any) -> nn.Module:
    found, structure = jax.tree.flatten_with_path(params)
    if others := [leaf for _, leaf in found if isinstance(leaf, Tensor)]:
        raise SpecError.at(
            "params", f"It holds {len(others)} torch tensors. Give JAX or NumPy arrays."
        )
    constants = [None if _is_array(leaf) else leaf for _, leaf in found]

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        leaves = [
            reduce(getattr, path, self) if path else constant
            for path, constant in zip(paths, constants, strict=True)
        ]
        return bridge.call(function, structure.unflatten(leaves), *args, **kwargs)

    with suppress(TypeError, ValueError):  # It then has no names for its arguments.
        vars(forward)["__signature__"] = inspect.signature(function)
    # The function is in the class, which copies share, so that JAX's compiled code is kept.
    name = getattr(function, "__name__", type(function).__name__)
    module: nn.Module = type(name, (nn.Module,), {"forward": forward})()
    paths = [_register(module, _steps(at), leaf) if _is_array(leaf) else [] for at, leaf in found]
    return module

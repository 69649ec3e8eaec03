"""Every use of an interface that torch keeps private. Check this file when torch is upgraded."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

CAST = torch.ops.aten._to_copy.default
#: The softmax that gives zeros, not NaN, for a query with no key.
SAFE_SOFTMAX = torch._safe_softmax
SOFTMAXES = frozenset({torch.ops.aten._softmax.default, torch.ops.aten._safe_softmax.default})
#: `Module.__call__` prefers this attribute, which is where `Module.compile` puts its result.
CALL_OVERRIDE = "_compiled_call_impl"
#: The attributes in which a module registers its tensors and children.
REGISTERS = frozenset({"_parameters", "_buffers", "_modules"})
#: Get and set cuDNN's older switch. The public setter raises once torch's test kit is imported.
CUDNN_TF32 = (
    getattr(torch._C, "_get_cudnn_allow_tf32", bool),
    getattr(torch._C, "_set_cudnn_allow_tf32", bool),
)


class DispatchMode(TorchDispatchMode):
    """The base of our dispatch modes, which see every operator that runs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch would import its compiler, for over a second, to hide the handler from it.
        return False

    @contextmanager
    def active(self) -> Iterator[None]:
        # A compiled function that meets a dispatch mode stays uncompiled for good.
        with uncompiled(), self:
            yield


@contextmanager
def without_modes() -> Iterator[None]:
    """A context or decorator within which no dispatch mode is active."""
    with _disable_current_modes():
        yield


def without_dispatch() -> Any:
    """As `without_modes`, much cheaper, and for plain tensors only."""
    return torch._C._DisableTorchDispatch()


def uncompiled() -> AbstractContextManager[Any]:
    """A context in which compiled code runs eagerly. It does not import the compiler."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


def always_compiled() -> Any:
    """A context in which the compiler raises where it would fall back to eager."""
    # Past its default limit of 8, torch runs each new shape uncompiled.
    return torch._dynamo.config.patch(
        recompile_limit=128,
        accumulated_recompile_limit=2**16,
        fail_on_recompile_limit_hit=True,
        suppress_errors=False,
    )


def exporting_ones_as_dynamic(enabled: bool) -> Any:
    """A context in which an axis of size 1 in the example is not fixed at 1."""
    settings: Any = torch.fx.experimental._config
    return settings.patch(backed_size_oblivious=enabled)


def inductor_default_cache() -> str:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()


def is_compiled(module: nn.Module) -> bool:
    """Whether a call of this module itself goes through `torch.compile`."""
    parts = (vars(module).get(name) for name in ("function", "forward", CALL_OVERRIDE))
    return type(module).__name__ == "OptimizedModule" or any(
        hasattr(part, "_torchdynamo_orig_callable")
        and not getattr(part, "_torchdynamo_disable", False)
        for part in parts
    )


def before_compiling(module: Any) -> Any:
    """The module that `torch.compile` wrapped; any other as it is."""
    return getattr(module, "_orig_mod", module)


def without_wrappers(name: str) -> str:
    """A tensor's dotted name, less the steps that compiling and checkpointing add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """The module's call with its hooks, ignoring `CALL_OVERRIDE`."""
    return partial(type(module)._call_impl, module)


def tensor_registers(module: nn.Module) -> tuple[Any, Any]:
    """The dictionaries that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


class _ReadThrough(dict[str, Any]):
    read: Callable[[Tensor], Tensor]

    def __getitem__(self, name: str) -> Any:
        return self.read(super().__getitem__(name))


@contextmanager
def reading_parameters(module: nn.Module, read: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """A context in which `module.weight` gives `read(weight)`."""
    before = module._parameters
    vars(module)["_parameters"] = register = _ReadThrough(before)
    register.read = read
    try:
        yield
    finally:
        vars(module)["_parameters"] = before


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_native_products(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for matrix products in a 16-bit `dtype`."""
    name = f"_is_mkldnn_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_supported"
    return bool(getattr(torch.ops.mkldnn, name, bool)())


@contextmanager
def replaced_cpu_kernel(operator: str, kernel: Callable[..., Any]) -> Iterator[None]:
    """Unlike a dispatch mode, this leaves compiled code compiled and fast paths open."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl(operator, kernel, "CPU", allow_override=True)
        yield


def empty_module(module: nn.Module) -> None:
    """Take away its weights, children and hooks."""
    for name, value in vars(nn.Module()).items():
        if isinstance(value, dict | set):
            vars(module)[name] = value


def copy_hooks(source: Tensor, target: Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


def drop_accumulation_hooks(tensor: Tensor) -> None:
    (tensor._post_accumulate_grad_hooks or {}).clear()


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Inside a checkpointed region, what autograd saves would count as the region's own."""
    autograd: Any = torch._C._autograd
    active = []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        active.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(active):
            autograd._push_saved_tensors_default_hooks(*hooks)


def version(tensor: Tensor) -> int:
    """Grows with each write to the tensor."""
    return 0 if tensor.is_inference() else tensor._version


def is_custom_node(node: object) -> bool:
    """Whether a node of an autograd graph comes from a `torch.autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@cache
def written_arguments(operator: Any) -> frozenset[int | str]:
    """The arguments that an operator writes to, by position and by name."""
    return frozenset(
        key
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
        for key in (position, argument.name)
    )


def is_table(tensor: Tensor) -> bool:
    """Inside a dispatch mode, whether it depends on no weight or activation: positions, angles, a
    bias by distance. Only the forward pass of a run with gradients can tell."""
    return torch.is_grad_enabled() and type(tensor) is Tensor and not tensor.requires_grad


@cache
def norm_decompositions() -> dict[str, Callable[..., Any]]:
    """By operator, torch's own statement of each fused norm in plain operators."""
    from torch._decomp import decomposition_table

    names = [
        f"native_{kind}_norm{end}"
        for kind in ("layer", "group", "batch")
        for end in ("", "_backward")
    ]
    return {name: decomposition_table[getattr(torch.ops.aten, name).default] for name in names}


def arguments_with_defaults(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def operator_parameters(function: Any) -> dict[str, inspect.Parameter]:
    """From the schema of an operator, or of a `custom_op`; empty for any other function."""
    operator = getattr(function, "_opoverload", function)
    if isinstance(operator, torch._ops.OpOverloadPacket):
        operator = getattr(operator, "default", None)
    if not isinstance(operator, torch._ops.OpOverload):
        return {}
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return {
        each.name: inspect.Parameter(
            each.name,
            kinds[each.kwarg_only],
            default=each.default_value if each.has_default_value() else inspect.Parameter.empty,
        )
        for each in operator._schema.arguments
    }


def is_view_of(tensor: Tensor, other: Tensor) -> bool:
    return tensor is other or tensor._base is other


@contextmanager
def untraced() -> Iterator[None]:
    """For our own long loops, whose events would fill the profiler's memory."""
    switch = getattr(torch.autograd, "_enable_record_function", lambda on: None)
    switch(False)
    try:
        yield
    finally:
        switch(True)


def has_profiler() -> bool:
    """The older one is marked for removal."""
    return hasattr(torch.autograd, "_enable_profiler_legacy")


@contextmanager
def profiled(*, memory: bool) -> Iterator[list[Any]]:
    """Yields a list that afterwards holds each thread's events. It stays empty inside a user's own
    profiler. This is the older profiler, because the newer prints to stderr whenever it starts."""
    autograd: Any = torch.autograd
    threads: list[Any] = []
    if not has_profiler() or autograd._profiler_enabled():
        yield threads
        return
    extra = torch._C._profiler._ExperimentalConfig()
    state = autograd.ProfilerState.CPU
    autograd._enable_profiler_legacy(
        autograd.ProfilerConfig(state, False, memory, False, False, False, extra)
    )
    # Compiled code marks its regions only when it is told that a profiler runs.
    autograd.profiler._set_is_profiler_enabled(True)
    try:
        yield threads
    finally:
        autograd.profiler._set_is_profiler_enabled(False)
        threads += autograd._disable_profiler_legacy()

"""The one interface to a side of a comparison, wherever and however it runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from parity.core.descriptors import Implementation
from parity.core.errors import Crash, SideError, SpecError, Unsupported, is_crash, is_device_fault
from parity.judge.dtypes import dtype_name, float64_device
from parity.report.progress import Progress
from parity.report.schema import Environment
from parity.sides.example import Example
from parity.sides.request import Request, Weights, call_once
from parity.sides.result import Result
from parity.sides.torch.copying import distinct
from parity.sides.torch.optimizer import PlainSteps, Steps
from parity.sides.torch.weights.mapping import WeightMap, weights_of
from parity.sides.torch.weights.sharing import Borrowed
from parity.sides.torch.weights.storage import STREAMED
from parity.spec.contract import Contract
from parity.spec.optimizer import OptimizerSettings

if TYPE_CHECKING:
    from parity.sides.torch.instance import Instance

#: From this many weights on, a pass takes long enough to be worth sparing.
LARGE = 2**24
# A large model has dozens of parts to judge, so they are streamed from a size this much smaller.
_PART = 8
Made = TypeVar("Made")


@dataclass(frozen=True)
class Placement:
    """How a side is fitted into an accelerator that cannot hold everything."""

    #: Its matrices stay on the host, and each is sent over when it is read.
    weights_on_host: bool = False
    #: Its widened runs are made on the host.
    oracle_on_host: bool = False


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a runner can be asked. It raises `SideError`, from `Unsupported`, for the rest."""

    gradients: bool
    float64: bool
    #: It takes any inputs and seed, and not only those that were recorded.
    new_inputs: bool = True
    new_weights: bool = True
    #: It is built anew from new weights, so whatever it derives from them follows them.
    rebuilds: bool = True
    #: It is a Python callable in this process: `Runner.function`.
    function: bool = False
    #: It is a torch module in this process: `Runner.instance`, `Request.module` and `record`.
    modules: bool = False
    #: It is a torch module in another process of this Python, where `Runner.call` can reach it.
    remote_modules: bool = False
    #: It cannot be taken apart, but shows what it computes on the way: `Request.inner_values`.
    inner_values: bool = False
    #: It runs no pass, and only continues prompts: it is a `ServerRunner`.
    completions: bool = False
    #: It runs nothing, and only holds the tensors of one pass: it is a `DumpRunner`.
    dump: bool = False

    @property
    def calls(self) -> bool:
        """Whether it takes a `Request.call`."""
        return self.function or self.remote_modules

    @property
    def parts(self) -> bool:
        """Whether its modules can be judged one by one."""
        return self.modules or self.remote_modules


@dataclass(kw_only=True, eq=False)
class Runner(ABC):
    #: `reference` or `candidate`.
    role: str
    name: str
    implementation: Implementation
    #: The model's plain module in the job's dtype, under this side's config. It is never run or
    #: changed: it gives the weights, and the names that results are reported under.
    plain: nn.Module
    device: torch.device
    dtype: torch.dtype
    seed: int
    train: bool = False
    #: False to run in train mode with every dropout rate at 0.
    dropout: bool = True
    #: It runs without TF32, unless it turns that on itself.
    full_precision: bool = False
    #: Its forward pass runs under autocast to this dtype, unless it is widened.
    autocast: torch.dtype | None = None
    #: Its float32 products keep only TF32's bits, as those of the other side may.
    emulates_tf32: bool = False
    #: Its config and options, for the report; and its overrides of the training check's optimiser.
    settings: dict[str, Any] = field(default_factory=dict)
    optimizer: Mapping[str, Any] = field(default_factory=dict)
    contract: Contract = field(default_factory=Contract)
    progress: Progress = field(default_factory=Progress)
    placement: Placement = Placement()
    #: It was taken out of a large model, and must compute as it does there.
    part_of_large: bool = False
    borrowed: Borrowed = field(default_factory=Borrowed)
    #: Where it runs or was recorded, if that is not this process.
    environment: Environment | None = None
    #: How many passes it has been asked for.
    passes: int = 0
    #: How far two calls of it differ, once that has been measured. See `spread.py`.
    spread: float | None = None

    @property
    @abstractmethod
    def abilities(self) -> Abilities: ...

    @abstractmethod
    def _run(self, request: Request) -> Result: ...

    def run(self, request: Request) -> Result:
        """Make one pass. The request's tensors stay unchanged. Raises `SideError`."""
        able = self.abilities
        needs = {
            "compute gradients": request.backward and not able.gradients,
            "run in float64": request.dtype == torch.float64 and not able.float64,
            "be called from this process": request.call is not call_once and not able.calls,
            "show its modules": (request.module or request.record) and not able.modules,
            "show its inner values": request.inner_values and not able.inner_values,
        }
        for what, lacking in needs.items():
            if lacking:
                raise self.cannot(what)
        self.check_dtype(request.dtype)
        self.passes += 1
        return self._run(request)

    def call(self, function: Callable[..., Made], *arguments: Any) -> Made:
        """`function(self, *arguments)`, in the process where the side is. It may return a `Result`,
        or tensors and plain values."""
        return function(self, *arguments)

    def make(self, function: Callable[..., Made], *arguments: Any) -> Made:
        """The same for an object that stays in that process. Only its methods may be used."""
        return function(self, *arguments)

    def derive(
        self, function: Callable[..., "Runner"], *arguments: Any, plain: nn.Module
    ) -> "Runner":
        """The same for another runner, whose plain module is like `plain`."""
        return function(self, *arguments)

    def check_indices(self, example: Example) -> None:  # noqa: B027
        """Raises `SideError` if the call would send its device an index that is out of range."""

    def forget(self) -> None:  # noqa: B027
        """Drop any state that earlier passes left, where that is possible."""

    def notes(self) -> list[str]:
        """What the report should say of how it was run."""
        return []

    def close(self) -> None:  # noqa: B027
        """End any processes that it has started."""

    def optimizer_steps(self, settings: OptimizerSettings, dtype: torch.dtype) -> Steps:
        """This side's optimiser, on a new copy of its weights in `dtype`."""
        device = float64_device(self.device) if dtype == torch.float64 else self.device
        with running(self.progress, self.role, "training"):
            steps = PlainSteps(settings, self.weights, device, dtype)
        return running(self.progress, self.role, "training")(steps.step)

    def check_dtype(self, dtype: torch.dtype | None) -> None:
        if dtype and self.contract.dtypes and dtype_name(dtype) not in self.contract.dtypes:
            reason = f"its contract allows only {', '.join(self.contract.dtypes)}"
            raise SideError(self.role, "forward", Unsupported(reason))

    def function(self) -> Callable[..., Any]:
        """The side as its user would call it, with the original weights."""
        raise self.cannot("be called from this process")

    def instance(
        self,
        dtype: torch.dtype | None = None,
        weights: Weights | None = None,
        *,
        fresh: bool = False,
        writable: bool = False,
        streamed: bool = False,
    ) -> "Instance":
        """The module that serves requests with this dtype and these weights, or a `fresh` one.

        Its parameters may share memory with other instances', unless it is `writable`. A
        `streamed` one is only for running: in a model that is, its matrices are not yet in `dtype`.
        """
        raise self.cannot("show its modules")

    def running(self, stage: str) -> AbstractContextManager[None]:
        """To be entered around a call of `function`."""
        return running(self.progress, self.role, stage)

    def cannot(self, what: str) -> SideError:
        return SideError(self.role, "forward", Unsupported(f"{self.name} cannot {what}"))

    @property
    def weight_map(self) -> WeightMap:
        """Which of its tensors are which of the plain module's, where that can be seen."""
        return WeightMap()

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The plain module's floating-point tensors, each under its first name."""
        return distinct(weights_of(self.plain))

    @cached_property
    def weight_count(self) -> int:
        return sum(tensor.numel() for tensor in self.weights.values())

    @property
    def is_large(self) -> bool:
        return self.weight_count >= LARGE

    @property
    def is_streamed(self) -> bool:
        return self.weight_count >= (STREAMED // _PART if self.part_of_large else STREAMED)

    def common_fields(self) -> dict[str, Any]:
        """The arguments that make another kind of runner for the same side."""
        return {each.name: getattr(self, each.name) for each in fields(Runner)}


@contextmanager
def running(progress: Progress, role: str, stage: str) -> Iterator[None]:
    """Announce that a side's code is about to run, and attribute any exception to that side."""
    progress.announce(role, stage)
    try:
        yield
    except (SideError, SpecError, Crash):
        raise
    except (Exception, SystemExit) as error:
        progress.device_failed |= is_device_fault(error)
        raise (Crash if is_crash(error) else SideError)(role, stage, error) from error

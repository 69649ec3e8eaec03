"""The cause of a dump's first wrong tensor. One module, with the inputs that it had in the dump,
is studied as if it were a candidate that gives the dumped output."""

import re
from dataclasses import dataclass, replace

from torch import Tensor

from parity.comparison.pair import Pair, Plan
from parity.diagnosis.failure import Clock, first_tensor
from parity.diagnosis.steps import Investigation
from parity.dumps.replay import Replay
from parity.dumps.values import Value, around
from parity.report.diagnosis import Diagnosis
from parity.sides.example import Example
from parity.sides.inputs import snapshot
from parity.sides.request import ModuleCall, Request
from parity.sides.result import Key, Result
from parity.sides.runner import Abilities, Runner
from parity.sides.torch.arguments import example_of
from parity.sides.torch.calls import Invocation
from parity.sides.torch.submodules import module_runner


@dataclass(kw_only=True, eq=False)
class _Dumped(Runner):
    """Gives the dumped output for this one example."""

    example: Example
    output: Tensor

    @property
    def abilities(self) -> Abilities:
        return Abilities(gradients=False, float64=False, new_inputs=False, new_weights=False)

    def _run(self, request: Request) -> Result:
        if request.example is not self.example or request.weights or request.dtype:
            raise self.cannot("be run on anything else")
        return Result({Key("output", "output"): self.output})


def _output_of(replay: Replay, module: str, since: Value) -> Value | None:
    """The paired value that is this module's output, in the call that made `since`."""
    later = list(replay.rows)[list(replay.rows).index(since) :]
    returned = (value for value in later if any(call.name == module for call in value.returned_by))
    return next(returned, None)


def _alone(pair: Pair, replay: Replay, call: ModuleCall, value: Value) -> Pair:
    """One call of the reference's module on the dump's inputs, against its dumped output."""
    instance, examples = replay.reference, []

    def keep(invocation: Invocation) -> None:
        if invocation.call == call:
            examples.append(snapshot(example_of(module, invocation.args, invocation.kwargs)))

    module, sample = instance.submodule(call.name), replay.sample(value)
    replay.run(instance, calling=keep)
    real = {} if sample.real is None else {"output": sample.real}
    example = replace(examples[0], select=first_tensor, real=real)
    output = sample.candidate.to(instance.device, sample.reference.dtype)
    return Pair(
        reference=module_runner(pair.reference, instance, module, module),
        candidate=_Dumped(**pair.candidate.common_fields(), example=example, output=output),
        example=example,
        rule=pair.rule,
        plan=Plan(checks={"forward": None}, grad=False),
    )


def with_cause(pair: Pair, found: Diagnosis, clock: Clock) -> Diagnosis:
    replay: Replay = pair.found["replay"]
    first = replay.failing[0]
    widest = around([first.maker, *(v.maker for v in replay.stretches[first] if not v.is_simple)])
    for name in () if found.cause else dict.fromkeys((found.module or "", first.maker, widest)):
        if (value := _output_of(replay, name, first)) is None:
            continue
        study = Investigation(pair, None, clock)
        with study.step("the cause", 0.6):
            call = next(call for call in value.returned_by if call.name == name)
            study = Investigation(alone := _alone(pair, replay, call, value), None, clock)
            study.run(alone.original, shrink=False)
        if cause := study.found.get("cause"):
            # If the cause names one submodule, blame that.
            words = {re.sub(r"\.(weight|bias)$", "", word) for word in re.findall(r"[\w.]+", cause)}
            parts = [part for part, _ in alone.reference.plain.named_modules() if part in words]
            name = ".".join(filter(None, (name, *parts))) if len(parts) == 1 else name
            explained = {key: study.found.get(key) for key in ("cause", "cause_kind", "pattern")}
            return found.model_copy(update=explained | {"module": name})
        found = found.model_copy(update={"pattern": found.pattern or study.found.get("pattern")})
    return found

"""Training loops that move data or combine gradients in another way."""

from functools import partial

import torch

from benchmarks.detection.catalogue.pieces import stored_in, wide
from benchmarks.detection.entries import Cause, Family, Kind
from parity.models.overlapped_io.executor import Executor, Transfers
from parity.models.overlapped_io.overlapped import OverlappedExecutor

FAMILY = Family(name="overlapped-io", config={"lr": 0.1})
fault, sound = FAMILY.fault, FAMILY.sound


class _Loop(Executor):
    """The plain loop with other transfers, or another update from each step's summed gradient."""

    def __init__(self, model, schedule, *, moves=Transfers, update=None):
        super().__init__(model, schedule)
        self.moves, self.update = moves, update
        self.memory = {}

    def transfers(self, source, deliver):
        return self.moves(source, deliver, self.device)

    @torch.no_grad()
    def step(self):
        if self.update is None:
            return super().step()
        for name, weight in self.model.named_parameters():
            self.update(weight, self.schedule, self.memory.setdefault(name, {}))
        return None


def _rate(schedule):
    return schedule.lr / schedule.gradient_accumulation


@sound()
def three_buffers(run):
    """Inputs and outputs move on threads."""
    run.executor = partial(OverlappedExecutor, buffers=3)


@sound()
def master_weights(run):
    """Updates go to a float32 copy of the weights."""

    def update(weight, schedule, memory):
        master = memory.setdefault("master", wide(weight).clone())
        weight.copy_(master.sub_(wide(weight.grad), alpha=_rate(schedule)))

    run.executor = partial(_Loop, update=update)


@sound()
def each_gradient_divided(run):
    """Each micro-batch's gradient is divided by their number before it is added."""

    class Dividing(Executor):
        def __init__(self, model, schedule):
            super().__init__(model, schedule.model_copy(update={"reduction": "sum"}))
            for weight in model.parameters():
                weight.register_hook(lambda gradient: gradient / schedule.gradient_accumulation)

    run.executor = Dividing


@fault(Kind.STATE)
def stale_input_at_each_step(run):
    """The prefetch does not cross a step, whose first micro-batch is then the previous one."""

    class Stale(Transfers):
        count = 0

        def receive(self):
            fresh, self.count = super().receive(), self.count + 1
            if self.count == 1 or self.count % 4 != 1:
                self.slot = fresh
            return self.slot

    run.executor = partial(_Loop, moves=Stale)


@fault(Kind.STATE)
def output_slots_reused(run):
    """Outputs are handed over as views of two slots, which later ones overwrite."""

    class Reusing(Transfers):
        def __init__(self, *args):
            super().__init__(*args)
            self.slots, self.count = ({}, {}), 0

        def send(self, outputs):
            slot, self.count = self.slots[self.count % 2], self.count + 1
            for name, tensor in outputs.items():
                slot.setdefault(name, tensor.detach().clone()).copy_(tensor.detach())
            self.deliver(dict(slot))

    run.executor = partial(_Loop, moves=Reusing)


@fault(Kind.LOSS)
def gradients_summed(run):
    """The accumulated gradient is never divided."""
    run.schedule = run.schedule.model_copy(update={"reduction": "sum"})


@fault(Kind.STATE)
def update_one_step_late(run):
    """Each step applies the gradient of the one before."""

    def update(weight, schedule, memory):
        weight.sub_(memory.get("late", 0 * weight), alpha=_rate(schedule))
        memory["late"] = weight.grad.clone()

    run.executor = partial(_Loop, update=update)


@fault(Kind.OPTION)
def weight_decay_left_on(run):
    """The optimiser's default decay of 0.01."""

    def update(weight, schedule, memory):
        weight.copy_(wide(weight) * (1 - 0.01 * schedule.lr) - _rate(schedule) * wide(weight.grad))

    run.executor = partial(_Loop, update=update)


@fault(Kind.RANGE, cause=Cause.NARROW_INTERMEDIATE, dtypes=("float32",))
def gradients_sent_in_bfloat16(run):
    """Gradients are compressed on their way to the optimiser."""

    def update(weight, schedule, memory):
        weight.sub_(stored_in(weight.grad, torch.bfloat16), alpha=_rate(schedule))

    run.executor = partial(_Loop, update=update)

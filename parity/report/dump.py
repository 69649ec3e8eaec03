"""How the tensors of a dump lined up with the reference's modules."""

from pydantic import Field

from parity.report.base import Number, Part, Verdict


class PairedTensor(Part):
    """A dumped tensor, or a part of one, that is a module's input or output."""

    name: str = Field(description="Its name in the dump.")
    module: str = Field(description="Its dotted name in the reference; empty for the whole model.")
    is_input: bool = Field(
        default=False, description="It goes into `module`, and was made by the module around that."
    )
    layout: str = Field(default="", description="How it was read, if not as it stands.")
    verdict: Verdict
    relative: Number = Field(description="The error made since the paired tensors before it.")
    ratio: Number = Field(description="That error divided by its limit: above 1 fails.")


class Stretch(Part):
    """Consecutive modules with no dumped tensor. They are judged together, at the next one."""

    modules: list[str] = Field(description="Their dotted names, in the order of the pass.")
    judged_at: str | None = Field(
        default=None, description="The next paired module; null if nothing judges them."
    )


class Dump(Part):
    paired: list[PairedTensor] = Field(default=[], description="In the order of the pass.")
    unpaired: list[str] = Field(default=[], description="Dumped tensors that match no module's.")
    uncovered: list[Stretch] = []

"""How one tensor compared."""

import math

from pydantic import Field

from parity.report.base import Number, Numbers, Part, Verdict


def is_gradient(kind: str) -> bool:
    """Whether a row of this kind is of a gradient."""
    return kind.endswith("_grad")


class Element(Part):
    index: list[int]
    reference: Number
    candidate: Number


class HeatMap(Part):
    """|candidate - reference| on at most 32 x 64 cells, each the largest in its bin."""

    rows: str = Field(description="The tensor's axes that were flattened into rows.")
    columns: str
    row_count: int = Field(description="Rows before binning.")
    column_count: int
    cells: list[Numbers] = Field(description="Null where all of the bin is padding.")
    limit: Number = Field(description="The row's `picture_limit`, which fixes the colour scale.")


class Histogram(Part):
    """How many elements differ by how much, a bin for each power of ten."""

    lowest_exponent: int = Field(description="Bin i counts [10^(lowest + i), 10^(lowest + i + 1)).")
    counts: list[int]
    equal: int
    non_finite: int
    over: int | None = Field(default=None, description="Finite differences above the map's limit.")


class Window(Part):
    """Both sides' own values, in at most 16 x 32 elements around the worst one."""

    first_row: int
    first_column: int
    reference: list[Numbers]
    candidate: list[Numbers]


class TensorDetail(Part):
    """A bounded picture of the difference, kept for the worst tensors of a case."""

    heat_map: HeatMap
    histogram: Histogram
    worst_elements: list[Element]
    window: Window | None = None


class TensorRow(Part):
    """One tensor. The values are those of the run in the job's dtype, unless only the logic
    question failed: then they are the widened runs', and `dtype` says so."""

    name: str
    kind: str = Field(
        description="output, input_grad, param_grad, input (written in place), buffer, cache, "
        "loss, update, state (the optimiser's), weight or decode_output."
    )
    module: str | None = Field(
        default=None, description="Set if this is a tensor of one module, which was run alone."
    )
    verdict: Verdict
    shape: list[int] = []
    axes: list[str] | None = None
    dtype: str = ""
    max_abs: Number = Field(description="The largest |candidate - reference|.")
    relative: Number = Field(description="RMS of the difference over RMS of the reference.")
    size: Number | None = Field(default=None, description="The RMS of the reference.")
    slope: Number | None = Field(
        default=None,
        description="The part of the difference in proportion to the reference: -0.01 is 1% less.",
    )
    worst: Element | None = None
    question: str = Field(
        description="What came closest to its limit, or failed: logic, precision, slope, "
        "repeatable, tolerance, budget, accepted, exact, ties, finite or structure."
    )
    error: Number = Field(description="What that question measured.")
    limit: Number
    limit_origin: str
    ratio: Number = Field(description="Error divided by limit: above 1 fails.")
    probe: str | None = Field(default=None, description="Null for the case as it was given.")
    no_grad: bool = Field(default=False, description="True if this is the run under no_grad.")
    step: int | None = Field(default=None, description="The training step, from 1.")
    ranks: list[int] = Field(
        default=[], description="If it fails on a side with `ranks`, those with its worst element."
    )
    left_out: int = Field(default=0, description="Elements not compared, as padding or mask fill.")
    message: str | None = None
    detail: TensorDetail | None = None

    @property
    def place(self) -> str:
        """Its name, with that of its module."""
        return f"{self.name} of {self.module}" if self.module else self.name

    @property
    def picture_limit(self) -> float:
        """The limit, if the row fails one that a single difference can be held against; else NaN.
        A passing tensor's limit is on its error as a whole, which some elements may lie above."""
        # With `rtol`, each element has a limit of its own.
        on_differences = self.question in ("logic", "precision")
        return self.limit if on_differences and self.verdict == Verdict.FAIL else math.nan

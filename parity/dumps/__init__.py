"""A verdict from the tensors that another implementation wrote out during one pass."""

from parity.core.descriptors import Implementation

IMPLEMENTATION = Implementation(
    name="dump",
    summary="Tensors that another implementation wrote out during one pass.",
    backward=False,
    float64=False,
)

"""A verdict from the tensors that another implementation wrote out during one pass."""

from parity.core.descriptors import Implementation

#: The files of a folder that are read.
SUFFIXES = (".safetensors", ".npz", ".npy", ".pt", ".pth")

IMPLEMENTATION = Implementation(
    name="dump",
    summary="Tensors that another implementation wrote out during one pass.",
    backward=False,
    float64=False,
)

"""A failing case as a zip file that someone else can run: spec, tensors, code and a script."""

from parity.repro.loading import Reproduction, load
from parity.repro.writing import write_bundle

__all__ = ["Reproduction", "load", "write_bundle"]

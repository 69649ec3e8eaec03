"""What a plug-in's cause is built from. Plug-ins import these names from here."""

from parity.sides.torch.alterations import INPUT, OUTPUT, Alteration, Op

__all__ = ["INPUT", "OUTPUT", "Alteration", "Op"]

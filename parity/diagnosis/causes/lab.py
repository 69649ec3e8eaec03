"""The names that plug-in causes imported in the first release."""

from parity.diagnosis.causes.experiments import Experiments as Lab
from parity.diagnosis.causes.experiments import Hypothesis

__all__ = ["Hypothesis", "Lab"]

"""Runs specs for the tests in this folder."""

from pathlib import Path

import parity

MUTANTS = Path(__file__).with_name("mutants.py")


def mutant(name):
    return {"python": f"{MUTANTS}:{name}"}


def run(model, verdict, **spec):
    """The cases of a spec, each of which must have this verdict."""
    report = parity.run({"model": model, "diagnose": False, **spec})
    wrong = [f"{case.name}: {case.summary}" for case in report.cases if case.verdict != verdict]
    assert report.cases and not wrong, "\n".join(wrong)
    return report.cases

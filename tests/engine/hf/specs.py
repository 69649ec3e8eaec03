from pathlib import Path

import parity
from parity.core.settings import validate
from parity.models.hf.model import TransformersModel
from parity.spec.cases import expand
from parity.spec.schema import Spec

SUBJECTS = Path(__file__).with_name("subjects.py")


def tiny(model_type, config=None, **keys):
    config = {"model_type": model_type, **(config or {})}
    return {"model": "hf", "size": "tiny", "config": config, "diagnose": False, **keys}


def attention(name):
    return {"name": "attention", "function": f"{SUBJECTS}:{name}"}


def case_of(spec):
    (case,) = parity.run(spec).cases
    return case


def model_of(spec):
    (case,) = expand([validate(Spec, spec)])
    return TransformersModel(case)

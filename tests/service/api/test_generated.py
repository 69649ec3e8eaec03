"""Generated requests: none may give a 500 or a traceback, or an answer that is not documented."""

import contextlib
import itertools
import json

import pytest
import schemathesis
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable
from schemathesis.checks import not_a_server_error
from schemathesis.core.control import SkipTest
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from parity import Spec, SpecError
from parity.core.registry import MODELS
from parity.spec.loading import parse_specs
from tests.service.harness import TINY, Server

QUICK = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """With no worker, so that nothing generated is ever run or downloaded."""
    with Server(tmp_path_factory.mktemp("idle"), "--no-worker") as server:
        yield server


@pytest.fixture(scope="module")
def api(idle):
    document = idle.http.get("/openapi.json").json()
    for methods in document["paths"].values():
        for operation in methods.values():
            for parameter in operation.get("parameters", ()):
                if parameter["name"] == "wait":
                    parameter["schema"]["maximum"] = 0.01
    schema = schemathesis.openapi.from_dict(document)
    schema.config.update(base_url=idle.url)
    return schema


def test_schemathesis_finds_nothing(api):
    operations = [result.ok() for result in api.get_all_operations()]
    assert len(operations) > 10
    for operation, mode in itertools.product(operations, schemathesis.GenerationMode):

        @settings(QUICK, max_examples=8)
        @given(operation.as_strategy(generation_mode=mode))
        def ask(case):
            with contextlib.suppress(TypeError, ValueError, KeyError):
                if 0.01 < float(case.query["wait"]) <= 3600:  # Valid for the server, and slow.
                    case.query["wait"] = 0.01
            case.call_and_validate(checks=CHECKS)

        with contextlib.suppress(SkipTest, Unsatisfiable):  # It has no input to get wrong.
            ask()


KEYS = sorted(
    {*Spec.model_fields, "python", "options", "weights", "rtol", "atol", "inputs.seq_len"}.union(
        *({*family.config.model_fields, *family.inputs.model_fields} for family in MODELS.values())
    )
)
WORDS = [*MODELS, "eager", "fused", "auto", "none", "bf16", "cpu", "forward", "f.py:f", "upload:x"]
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(WORDS)
    | st.text(st.characters(), max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYS) | st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)
specs = st.builds(
    lambda model, rest: {"model": model, **rest},
    st.sampled_from(sorted(MODELS)),
    st.dictionaries(st.sampled_from(sorted(Spec.model_fields)), values, max_size=2),
)


@settings(QUICK, max_examples=300)
@given(specs)
@example({**TINY, "name": "\ud800"})
@example({**TINY, "config": {"\ud800": 1}})
@example({**TINY, "pretrained": "a\0b"})
@example({**TINY, "pretrained": "~nobody-has-this-name/x"})
@example({**TINY, "candidate": {"python": "\0.py:f"}})
@example({**TINY, "matrix": {"name": ["\0"]}})
@example({**TINY, "matrix": {"config.layer_norm_eps": [float("nan")]}})
def test_a_nearly_right_spec_is_accepted_or_refused(idle, spec):
    response = idle.http.post("/v1/jobs", content=json.dumps(spec))
    assert response.status_code in (202, 422), idle.log[-3000:]


@settings(QUICK, max_examples=400)
@given(
    st.binary(max_size=40)
    | st.text("model: {}[]&*!|>-,?#%'\"\\\n\t0.e_<", max_size=40)
    | specs.map(yaml.safe_dump)
)
def test_the_spec_reader_raises_only_its_own_error(text):
    try:
        assert parse_specs(text)
    except SpecError as error:
        assert str(error)

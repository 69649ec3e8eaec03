"""Sizes that are read from transformers' source are the ones that its configs really have."""

import pytest
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from parity.core.errors import SpecError
from parity.models.hf.configuration import blueprint
from parity.models.hf.examples import Examples
from parity.models.hf.own_sizes import own_sizes
from parity.spec.loading import checked_specs

pytestmark = pytest.mark.long


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", ["tiny", "full"])
def test_no_model_type_is_given_a_size_that_it_lacks(size):
    checked = set()
    for name in CONFIG_MAPPING.keys():  # noqa: SIM118 (iterating it would import every class)
        spec = {"model": "hf", "config": {"model_type": name, "size": size}}
        case = checked_specs([spec]).cases[0]
        if not (sizes := own_sizes(case.spec, case.config, {})):
            continue
        try:
            plan = blueprint(case, None, {})
            examples = Examples(plan, None, labelled=True)
        except SpecError:
            continue
        for key in sizes.keys() & {*case.family.weight_sizes, *case.family.positions}:
            assert sizes[key] == getattr(plan.config, key), (name, key)
            assert key not in case.family.positions or examples.main == "input_ids", name
        checked.add(name)
    assert checked >= {"llama", "gpt2", "bert", "mistral", "mixtral", "qwen2", "gemma2", "phi3"}

"""Checks settings against each other, as far as that needs no checkpoint and no torch."""

from typing import Any

from parity.core.descriptors import Family
from parity.core.errors import SpecError
from parity.spec.schema import Spec


def _known(spec: Spec, config: Any, key: str) -> Any:
    """None if a checkpoint or a library will decide it."""
    stated = key in config.model_fields_set
    return None if spec.pretrained and not stated else getattr(config, key, None)


def check_inputs(family: Family, spec: Spec, config: Any, inputs: Any) -> None:
    if getattr(inputs, "text", None) and family.pretrained and not spec.pretrained:
        raise SpecError.at(
            "inputs.text", "Text needs a tokenizer. Set pretrained, or give batch and seq_len."
        )
    for key in () if getattr(inputs, "text", None) else family.positions:
        if isinstance(most := _known(spec, config, key), int) and 0 < most < inputs.seq_len:
            raise SpecError.at(
                "inputs.seq_len",
                f"Got {inputs.seq_len} tokens; the model takes {most}. Lower it, or raise {key}.",
            )


def check_overrides(family: Family, spec: Spec, config: Any, overridden: Any, role: str) -> None:
    """`overridden` is one side's config."""
    for key in family.weight_sizes:
        shared, own = _known(spec, config, key), getattr(overridden, key, None)
        if shared is not None and own is not None and own != shared:
            raise SpecError.at(
                f"{role}.config",
                f"{key} is {own} on this side and {shared} on the other, so they cannot share "
                "weights. Set it in the spec's own config.",
            )

"""Checks settings against each other, as far as that needs no torch.

`sizes` are the model's own, from its checkpoint or its library, where the caller has read them.
"""

from collections.abc import Mapping
from typing import Any

from parity.core.descriptors import Family
from parity.core.errors import SpecError
from parity.spec.schema import Spec


def _known(spec: Spec, config: Any, key: str, sizes: Mapping[str, Any]) -> Any:
    """None if it is not known yet."""
    if key not in config.model_fields_set and (spec.pretrained or key in sizes):
        return sizes.get(key)
    return getattr(config, key, None)


def check_inputs(
    family: Family, spec: Spec, config: Any, inputs: Any, sizes: Mapping[str, Any]
) -> None:
    if getattr(inputs, "text", None) and family.pretrained and not spec.pretrained:
        raise SpecError.at(
            "inputs.text", "Text needs a tokenizer. Set pretrained, or give batch and seq_len."
        )
    for key in () if getattr(inputs, "text", None) else family.positions:
        if isinstance(most := _known(spec, config, key, sizes), int) and 0 < most < inputs.seq_len:
            fix = "Lower it." if spec.pretrained else f"Lower it, or raise {key}."
            raise SpecError.at(
                "inputs.seq_len", f"Got {inputs.seq_len} tokens; the model takes {most}. {fix}"
            )


def check_overrides(
    family: Family, spec: Spec, config: Any, overridden: Any, role: str, sizes: Mapping[str, Any]
) -> None:
    """`overridden` is one side's config."""
    for key in family.weight_sizes:
        shared, own = _known(spec, config, key, sizes), _known(spec, overridden, key, {})
        if shared is not None and own is not None and own != shared:
            raise SpecError.at(
                f"{role}.config",
                f"{key} is {own} on this side and {shared} on the other, so they cannot share "
                "weights. Set it in the spec's own config.",
            )

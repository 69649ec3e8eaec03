"""A checkpoint's sizes, for checking a spec in a process that has not loaded torch."""

from collections.abc import Mapping
from typing import Any

from parity.models.hf.settings import Config
from parity.spec.schema import Spec

# With one of these, the text has a config of its own, or `seq_len` counts something else.
_NOT_PLAIN_TEXT = {"text_config", "conv_dim", "num_mel_bins", "max_target_positions", "depths"}


def own_sizes(spec: Spec, config: Config, stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """`stored` is the checkpoint's config.json, if the spec names one. Sizes that the spec changes
    are left to the worker, which has transformers' defaults and its aliases for keys."""
    changed = config.model_extra or (config.size or spec.size) == "tiny"
    return {} if changed or stored.keys() & _NOT_PLAIN_TEXT else stored

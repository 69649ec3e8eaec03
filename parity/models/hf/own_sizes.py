"""A model's sizes, for checking a spec in a process that has not loaded torch.

Importing a config class takes seconds and loads torch, so its defaults are read from its source.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from parity.core.settings import canonical
from parity.models.hf.settings import Config
from parity.models.hf.tiny_sizes import small_sizes
from parity.spec.schema import Spec

# As a dataclass's field, or as an argument of `__init__`.
_DEFAULT = re.compile(r"^ +(\w+)(?:: [^=\n]+)? ?= ?(\d+),?$", re.MULTILINE)
_ALIAS = re.compile(r'"(\w+)": "(\w+)"')
# With one of these, the text has a config of its own, or `seq_len` counts something else.
_NOT_PLAIN_TEXT = re.compile(
    r"sub_configs|conv_dim|mel_bins|speech_|encoder_num_hidden_layers|depths|max_target_positions"
)


@lru_cache(maxsize=1024)
def _source(model_type: str) -> str:
    """Empty unless the type has a file to itself."""
    name, package = canonical(model_type).replace("-", "_"), find_spec("transformers")
    if package and package.origin and name.isidentifier():
        with suppress(OSError):
            path = Path(package.origin).with_name("models") / name / f"configuration_{name}.py"
            source = path.read_text("utf-8")
            alone = len(re.findall(r"^ +model_type\b.*=", source, re.MULTILINE)) == 1
            return source if alone and not _NOT_PLAIN_TEXT.search(source) else ""
    return ""


def own_sizes(spec: Spec, config: Config, stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """`stored` is the checkpoint's config.json, if the spec names one."""
    written = config.model_extra or {}
    source = _source(str(stored.get("model_type") or config.model_type))
    if not source or written.keys() & {"architectures", "transformers_version"}:
        return {}
    aliases = dict(_ALIAS.findall(source))
    sizes = {name: int(value) for name, value in _DEFAULT.findall(source)}
    if spec.pretrained:
        sizes = {name: value for name, value in stored.items() if type(value) is int}
    if (config.size or spec.size) == "tiny":
        sizes |= small_sizes(sizes, written)
        sizes.pop("vocab_size", None)  # With text, it stays as it is.
    sizes |= {aliases.get(name, name): value for name, value in written.items()}
    return sizes | {alias: sizes[name] for alias, name in aliases.items() if name in sizes}

"""Which config keys reach transformers.

A config may come from a stranger, and transformers keeps any key that it is given. So only the
keys that the model type is seen to read are passed on, and never one that picks code or a file.
"""

import dataclasses
import inspect
import math
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from parity.core.errors import SpecError, unknown_name
from parity.core.settings import canonical
from parity.models.config_json import TransformersConfig

_LOADS_CODE = re.compile(
    r"^_|(attn|experts)_implementation|auto_map|custom_pipelines|remote_code|^backbone(_kwargs)?$"
    r"|use_(timm|pretrained)_backbone|transformers_weights|(quantization|fusion|kernel)_config"
    r"|use_kernels|name_or_path"
)
# These change what a call returns or how weights are stored, which the spec decides.
_OURS = re.compile(r"(torch_)?dtype|return_dict|use_cache|output_(attentions|hidden_states)")
# Read by the base class, for every type.
_SHARED = (
    "rope_theta",
    "rope_scaling",
    "partial_rotary_factor",
    "num_labels",
    "is_causal",
    "per_layer_config",
)
_READ = re.compile(r"""(?:kwargs\.(?:pop|get)\(|[gh][ea][ts]attr\([\w.]*config,)\s*["'](\w+)["']""")
_NON_FINITE = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}
# They build their network from another library, by a name that the config gives.
_FOREIGN = ("timm_wrapper", "timm_backbone")


def config_class(model_type: object, field: str) -> tuple[str, Any]:
    """The type's name as transformers spells it, and its config class."""
    names = CONFIG_MAPPING.keys()
    spelt = {canonical(name): name for name in names if name not in _FOREIGN}
    if canonical(str(model_type)) not in spelt:
        message = unknown_name("model type", model_type, spelt.values()).partition(" Known:")[0]
        raise SpecError.at(
            field, f"{message} Only transformers' own are built, never a checkpoint's code."
        )
    name = spelt[canonical(str(model_type))]
    return name, CONFIG_MAPPING[name]


def declared(kind: Any) -> list[str]:
    """The arguments of a config class."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    parameters = inspect.signature(kind.__init__).parameters
    return [name for name in parameters if name not in ("self", "kwargs")]


@cache
def _known(kind: Any) -> frozenset[str]:
    """Also the older names that its code still accepts, and options that only the model reads."""
    folder = Path(inspect.getfile(kind)).parent
    sources = (path.read_text("utf-8") for path in folder.glob("[cm]o*.py"))
    read = {name for source in sources for name in _READ.findall(source)}
    # A method or a table of the class is never a setting.
    read = {name for name in read if isinstance(getattr(kind, name, 0), int | property | None)}
    return frozenset({*declared(kind), *kind.attribute_map, *_SHARED, *read})


def _argument(kind: Any, name: str) -> str:
    """Of a key's several names, the one that the class declares."""
    stored = kind.attribute_map.get(name, name)
    return next((n for n in declared(kind) if kind.attribute_map.get(n, n) == stored), stored)


def _value(value: Any) -> Any:
    if isinstance(value, Mapping):
        if set(value) == {"__float__"}:
            return _value(value["__float__"])
        return {k: _value(v) for k, v in value.items() if not _LOADS_CODE.search(str(k))}
    if isinstance(value, list):
        return [_value(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d*)?[eE][-+]?\d+", value):
        return float(value)
    return _NON_FINITE.get(value, value) if isinstance(value, str) else value


def accepted(
    kind: Any, given: Mapping[str, Any], dropped: list[str], *, stored: bool, field: str
) -> dict[str, Any]:
    """`given` under the class's own names. Keys with no effect are added to `dropped`; an unknown
    one is refused, unless it is one of the leftovers that a `stored` config.json always has."""
    known, kept = _known(kind), {}
    for key, value in given.items():
        name = key if key in known else key.lower().replace("-", "_")
        if name in ("model_type", "architectures", "transformers_version"):
            continue
        if _LOADS_CODE.search(name) or _OURS.fullmatch(name):
            if not stored and not _OURS.fullmatch(name):
                raise SpecError.at(
                    f"{field}.{key}",
                    "It would choose the code that runs, which a config may not. Remove it; "
                    "`reference` and `candidate` name the implementations.",
                )
            dropped.append(key)
        elif name in kind.sub_configs and isinstance(value, Mapping):
            kept[name] = _part(kind, name, value, dropped, stored=stored, field=f"{field}.{key}")
        elif name in known:
            kept[_argument(kind, name)] = _value(value)
        elif TransformersConfig.without_effect([name]) or (
            stored
            and (field.startswith("pretrained") or not get_close_matches(name, known, 1, 0.9))
        ):
            dropped.append(key)
        else:
            message = unknown_name(f"key of {kind.model_type}", key, known)
            raise SpecError.at(f"{field}.{key}", message.partition(" Known:")[0])
    return kept


def _part(
    whole: Any, name: str, given: Mapping[str, Any], dropped: list[str], *, stored: bool, field: str
) -> dict[str, Any]:
    kind, named = whole.sub_configs[name], {}
    if not hasattr(kind, "attribute_map"):  # AutoConfig: the part names its own type.
        model_type = given.get("model_type") or getattr(whole(), name).model_type
        named["model_type"], kind = config_class(model_type, f"{field}.model_type")
    return {**named, **accepted(kind, given, dropped, stored=stored, field=field)}

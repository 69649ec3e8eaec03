"""Which config keys reach transformers.

A config may be untrusted, and transformers accepts any key. So we pass on only the keys that the
model type's source code reads, and never one that selects code or a file to load.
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
_SET_BY_SPEC = re.compile(r"(torch_)?dtype|return_dict|use_cache|output_(attentions|hidden_states)")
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
# These model types load a network from another library, by a name in the config.
_TIMM_TYPES = ("timm_wrapper", "timm_backbone")


def config_class(model_type: object, field: str) -> tuple[str, Any]:
    """The type's name as transformers spells it, and its config class."""
    names = CONFIG_MAPPING.keys()
    spelt = {canonical(name): name for name in names if name not in _TIMM_TYPES}
    if canonical(str(model_type)) not in spelt:
        message = unknown_name("model type", model_type, spelt.values()).partition(" Known:")[0]
        raise SpecError.at(
            field, f"{message} Only built-in types are run, never a checkpoint's code."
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
    """A config class's arguments, their older names, and options that only the model code reads."""
    folder = Path(inspect.getfile(kind)).parent
    sources = (path.read_text("utf-8") for path in folder.glob("[cm]o*.py"))
    read = {name for source in sources for name in _READ.findall(source)}
    # Leave out the class's methods and lookup tables, which are not settings.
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
    kind: Any, keys: Mapping[str, Any], dropped: list[str], *, stored: bool, field: str
) -> dict[str, Any]:
    """`keys`, renamed as the config class declares them. Keys with no effect go into `dropped`.
    An unknown key is an error, except in a saved config.json (`stored`), which has stale keys."""
    known, kept = _known(kind), {}
    for key, value in keys.items():
        name = key if key in known else key.lower().replace("-", "_")
        path = f"{field}.{key}"
        if name in ("model_type", "architectures", "transformers_version"):
            continue
        if _LOADS_CODE.search(name) or _SET_BY_SPEC.fullmatch(name):
            if not stored and not _SET_BY_SPEC.fullmatch(name):
                raise SpecError.at(
                    path,
                    "It would choose the code that runs, which a config may not. Remove it; "
                    "`reference` and `candidate` name the implementations.",
                )
            dropped.append(key)
        elif name in kind.sub_configs and isinstance(value, Mapping):
            kept[name] = _sub_config(kind, name, value, dropped, stored=stored, field=path)
        elif name in known:
            kept[_argument(kind, name)] = _value(value)
        elif TransformersConfig.without_effect([name]) or (
            stored
            and (field.startswith("pretrained") or not get_close_matches(name, known, 1, 0.9))
        ):
            dropped.append(key)
        else:
            message = unknown_name(f"key of {kind.model_type}", key, known)
            raise SpecError.at(path, message.partition(" Known:")[0])
    return kept


def _sub_config(
    parent: Any, name: str, keys: Mapping[str, Any], dropped: list[str], *, stored: bool, field: str
) -> dict[str, Any]:
    kind, named = parent.sub_configs[name], {}
    if not hasattr(kind, "attribute_map"):  # AutoConfig: the part names its own type.
        model_type = keys.get("model_type") or getattr(parent(), name).model_type
        named["model_type"], kind = config_class(model_type, f"{field}.model_type")
    return {**named, **accepted(kind, keys, dropped, stored=stored, field=field)}

"""Builds a transformers config from the spec and the checkpoint, and picks the model class."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import transformers
from transformers.models.auto import modeling_auto

from parity.core.errors import SpecError, describe, shown
from parity.models.hf import Task
from parity.models.hf.keys import accepted, config_class, declared
from parity.models.hf.tiny import shrink
from parity.models.pretrained import Checkpoint
from parity.spec.cases import Case
from parity.spec.resolve import resolve_config

# Limit these counts: each layer or label is a Python object, made before the memory check runs.
_COUNTED = re.compile(r"(\w+_)?(layers?|blocks|labels|experts)|depths?")
_MAX_LABELS = 2**15
# transformers lists a task's classes in MODEL_FOR_<TASK>_MAPPING_NAMES, except for these tasks.
_MAPPINGS = {
    "seq2seq-lm": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "speech-seq2seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ",
    "base": "MODEL",
}
# The default task is the first of these that the type has: seq2seq-lm for BART, masked-lm for BERT.
_DEFAULT_TASKS = (
    "speech-seq2seq",
    "seq2seq-lm",
    "masked-lm",
    "causal-lm",
    "zero-shot-image-classification",
    "image-classification",
    "base",
)


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    task: str
    model_class: Any
    config: Any
    tiny: bool
    notes: list[str]


def blueprint(case: Case, checkpoint: Checkpoint | None, overrides: Mapping[str, Any]) -> Blueprint:
    """One side's config and class. The checkpoint or a pasted config.json gives the full-size
    architecture, `size: tiny` shrinks it, and keys written by hand override both."""
    requested = resolve_config(case.family, case.spec, overrides, "config")
    stored = checkpoint.config if checkpoint else {}
    model_type, kind = _model_type(requested.model_type, stored, checkpoint)
    written = {key: value for key, value in requested.model_extra.items() if key not in overrides}
    architectures = written.get("architectures") or stored.get("architectures") or []
    tiny = (requested.size or case.spec.size) == "tiny"
    task, model_class = _choose_class(
        model_type,
        requested.task,
        [str(name) for name in architectures] if isinstance(architectures, list) else [],
        stored=checkpoint is not None and not tiny,
    )
    if stored.get("quantization_config") and not tiny:
        raise SpecError.at("pretrained", "Its weights are quantised. Name the original model.")

    dropped: list[str] = []
    pasted = bool(written.keys() & {"architectures", "transformers_version"})
    base = accepted(kind, stored, [], stored=True, field="pretrained")
    fixed = accepted(kind, written, dropped, stored=pasted, field="config")
    if pasted:
        base, fixed = _merged(base, fixed), {}
    side = {key: value for key, value in requested.model_extra.items() if key in overrides}
    last = accepted(kind, side, dropped, stored=False, field="config")
    base |= _for_task(kind, task)
    _refuse_huge_counts(fixed, "config")  # Shrinking makes a table with an entry for each layer.
    small = shrink(_construct(kind, _merged(base, _switches(fixed))), fixed) if tiny else {}
    if case.inputs.text:
        small.pop("vocab_size", None)
    config = _construct(kind, _merged(base, small, fixed, last))
    if not isinstance(config, model_class.config_class):
        config = _text_part(config, model_class)
    _use_plain_settings(config)
    if task == "sequence-classification" and getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0  # A decoder-only classifier needs it to find each row's end.

    notes = [f"The model is transformers' {model_class.__name__}."]
    if tiny:
        changes = ", ".join(_listed({k: v for k, v in small.items() if k not in fixed}))
        weights = " The weights are seeded, not the checkpoint's." if checkpoint else ""
        notes.append(f"size: tiny set {changes}.{weights}")
    if dropped:
        notes.append(f"Config keys with no effect on {model_type}: {', '.join(dropped)}.")
    return Blueprint(task=task, model_class=model_class, config=config, tiny=tiny, notes=notes)


def _model_type(
    written: str | None, stored: Mapping[str, Any], checkpoint: Checkpoint | None
) -> tuple[str, Any]:
    if checkpoint is None or (written and "model_type" not in stored):
        return config_class(written, "config.model_type")
    found = config_class(stored.get("model_type"), "pretrained")
    if written and config_class(written, "config.model_type") != found:
        raise SpecError.at(
            "config.model_type",
            f"Got {shown(written)}, but {checkpoint.name!r} is a {found[0]!r} model. Leave it out.",
        )
    return found


def _for_task(kind: Any, task: str) -> dict[str, Any]:
    wanted: dict[str, Any] = {"is_decoder": True, "causal": True} if task == "causal-lm" else {}
    # SpecAugment draws from NumPy, and needs a weight that fine-tuned checkpoints leave out.
    wanted |= {"mask_time_prob": 0.0, "mask_feature_prob": 0.0}
    return {name: value for name, value in wanted.items() if name in declared(kind)}


def _switches(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Only the keys that turn features on. A user's small size could clash with the full sizes."""
    return {name: value for name, value in keys.items() if isinstance(value, bool | str)}


def _merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        if "rope_parameters" in layer:
            merged.pop("rope_scaling", None)
        elif layer.keys() & {"rope_scaling", "rope_theta"} and "rope_parameters" in merged:
            # transformers prefers `rope_parameters` to the older keys, so copy the override there.
            older = {"rope_theta": layer["rope_theta"]} if "rope_theta" in layer else {}
            merged["rope_parameters"] = {**(merged["rope_parameters"] or {}), **older}
        for name, value in layer.items():
            nested = name.endswith("config") and name != "per_layer_config"
            nested = nested and isinstance(merged.get(name), dict)
            merged[name] = _merged(merged[name], value) if nested and value else value
    return merged


def _construct(kind: Any, keys: Mapping[str, Any]) -> Any:
    _refuse_huge_counts(keys, "config")
    try:
        return kind(**copy.deepcopy(keys))
    except Exception as error:
        raise SpecError.at("config", f"transformers refuses it: {describe(error)}") from error


def _refuse_huge_counts(keys: Mapping[str, Any], field: str) -> None:
    for name, value in keys.items():
        if isinstance(value, Mapping):
            _refuse_huge_counts(value, f"{field}.{name}")
        elif type(value) is int and _COUNTED.fullmatch(str(name)):
            most = _MAX_LABELS if name.endswith("labels") else 1024
            if not -1 <= value <= most:
                raise SpecError.at(f"{field}.{name}", f"Got {value}. It must be 0 to {most}.")


def _text_part(config: Any, model_class: Any) -> Any:
    """The sub-config that the language model of a multimodal architecture takes."""
    parts = (getattr(config, name) for name in config.sub_configs)
    return next((part for part in parts if isinstance(part, model_class.config_class)), config)


def _use_plain_settings(config: Any) -> None:
    """Select eager code, turn the cache off, and move special token ids into the vocabulary."""
    config._attn_implementation = config._experts_implementation = "eager"
    if hasattr(config, "use_cache"):
        config.use_cache = False
    vocabulary = getattr(config, "vocab_size", None)
    for name, token in list(vars(config).items()):
        special = re.fullmatch(r"(pad|bos|eos|sep|cls|decoder_start)_token_id", name)
        if special and vocabulary and isinstance(token, int) and token >= vocabulary:
            setattr(config, name, token % vocabulary)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _use_plain_settings(part)


def _listed(keys: Mapping[str, Any], prefix: str = "") -> list[str]:
    lines = []
    for name, value in keys.items():
        if isinstance(value, Mapping):
            lines += _listed(value, f"{prefix}{name}.")
        elif not isinstance(value, str):
            lines.append(f"{prefix}{name} {value}")
    return lines


def _task_classes(model_type: str, tasks: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The task and class name of each class that the model type has for `tasks`."""
    for task in tasks:
        prefix = _MAPPINGS.get(task, f"MODEL_FOR_{task.upper().replace('-', '_')}")
        names = getattr(modeling_auto, f"{prefix}_MAPPING_NAMES").get(model_type, ())
        yield from ((task, name) for name in ([names] if isinstance(names, str) else names))


def _choose_class(
    model_type: str, task: str | None, architectures: Sequence[str], *, stored: bool
) -> tuple[str, Any]:
    """The task and its class. A checkpoint (`stored`) with an unsupported head loads without it."""
    available = list(_task_classes(model_type, [task] if task else get_args(Task)))
    named = [entry for entry in available if entry[1] in architectures]
    # The older name of the language-model heads, which BERT's own checkpoints do not use.
    has_lm = any(name.endswith(("LMHeadModel", "ForPreTraining")) for name in architectures)
    order = ("base", *_DEFAULT_TASKS) if stored and architectures and not has_lm else _DEFAULT_TASKS
    choices = named or (available if task else list(_task_classes(model_type, order)))
    if not choices:
        tasks = ", ".join(dict(_task_classes(model_type, get_args(Task))))
        raise SpecError.at(
            "config.task" if task else "config.model_type",
            f"transformers has no {task or 'stand-alone'} model of type {model_type!r}. "
            + (f"Set config.task to one of: {tasks}." if tasks else "Write it as a python model."),
        )
    chosen, name = choices[0]
    return chosen, getattr(transformers, name)

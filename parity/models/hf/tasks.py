"""Picks the transformers class for a model type and a task."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args

import transformers
from transformers.models.auto import modeling_auto

from parity.core.errors import SpecError
from parity.models.hf.settings import Task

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


def _task_classes(model_type: str, tasks: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The task and class name of each class that the model type has for `tasks`."""
    for task in tasks:
        prefix = _MAPPINGS.get(task, f"MODEL_FOR_{task.upper().replace('-', '_')}")
        names = getattr(modeling_auto, f"{prefix}_MAPPING_NAMES").get(model_type, ())
        yield from ((task, name) for name in ([names] if isinstance(names, str) else names))


def choose(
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

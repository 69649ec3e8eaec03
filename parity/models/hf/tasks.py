"""Which of transformers' classes stands for a model type and a task."""

from collections.abc import Iterator, Sequence
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from parity.core.errors import SpecError

_MAPPINGS = {
    "causal-lm": "MODEL_FOR_CAUSAL_LM",
    "masked-lm": "MODEL_FOR_MASKED_LM",
    "seq2seq-lm": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "speech-seq2seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ",
    "sequence-classification": "MODEL_FOR_SEQUENCE_CLASSIFICATION",
    "token-classification": "MODEL_FOR_TOKEN_CLASSIFICATION",
    "question-answering": "MODEL_FOR_QUESTION_ANSWERING",
    "image-classification": "MODEL_FOR_IMAGE_CLASSIFICATION",
    "zero-shot-image-classification": "MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION",
    "audio-classification": "MODEL_FOR_AUDIO_CLASSIFICATION",
    "ctc": "MODEL_FOR_CTC",
    "base": "MODEL",
}
# BART has all of the first three heads and BERT the next two; each is known for the first it has.
_USUAL = (
    "speech-seq2seq",
    "seq2seq-lm",
    "masked-lm",
    "causal-lm",
    "zero-shot-image-classification",
    "image-classification",
    "base",
)


def class_names(task: str, model_type: str) -> tuple[str, ...]:
    found = getattr(modeling_auto, f"{_MAPPINGS[task]}_MAPPING_NAMES").get(model_type, ())
    return (found,) if isinstance(found, str) else tuple(found)


def _offers(model_type: str, tasks: Sequence[str]) -> Iterator[tuple[str, str]]:
    return ((task, name) for task in tasks for name in class_names(task, model_type))


def choose(
    model_type: str, task: str | None, architectures: Sequence[str], *, stored: bool
) -> tuple[str, Any]:
    """The task and its class. Weights that are `stored` with a head unknown here get no head."""
    offers = list(_offers(model_type, [task] if task else list(_MAPPINGS)))
    named = [offer for offer in offers if offer[1] in architectures]
    # The older name of the language-model heads, which BERT's own checkpoints do not use.
    has_lm = any(name.endswith(("LMHeadModel", "ForPreTraining")) for name in architectures)
    order = ("base", *_USUAL) if stored and architectures and not has_lm else _USUAL
    choices = named or (offers if task else list(_offers(model_type, order)))
    if not choices:
        tasks = ", ".join(dict.fromkeys(task for task, _ in _offers(model_type, list(_MAPPINGS))))
        raise SpecError.at(
            "config.task" if task else "config.model_type",
            f"transformers has no {task or 'stand-alone'} model of type {model_type!r}. "
            + (f"Set config.task to one of: {tasks}." if tasks else "Write it as a python model."),
        )
    chosen, name = choices[0]
    return chosen, getattr(transformers, name)

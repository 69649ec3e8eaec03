"""Drawing padding and tokens. A `real` mask is (batch, length), and false at padding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from parity.core.errors import SpecError
from parity.models.config_json import TextInputs
from parity.models.pretrained import Checkpoint

IGNORED_LABEL = -100


def draw_real(batch: int, length: int, padding: str) -> Tensor:
    """Rows keep at least one position, and lose at least one if they have two. The first of
    several rows stays whole, as the longest of a real batch does. Holes spare position 0, so that
    a causal query always has a key."""
    if padding == "none" or length == 1:
        return torch.ones(batch, length, dtype=torch.bool)
    if padding == "holes":
        real = torch.rand(batch, length) < 0.5
        real[:, 0] = True
        real[torch.arange(batch), torch.randint(1, length, (batch,))] = False
    else:
        real = _runs(torch.randint(length // 2, length, (batch,)), length, padding)
    if batch > 1:
        real[0] = True
    return real


def _runs(counts: Tensor, length: int, padding: str) -> Tensor:
    real = torch.arange(length) < counts[:, None]
    return real.flip(1) if padding == "left" else real


def additive(visible: Tensor, hidden: float) -> Tensor:
    """A float32 mask that is 0 where `visible` and `hidden` elsewhere."""
    return torch.zeros(visible.shape).masked_fill_(~visible, hidden)


def next_token_labels(ids: Tensor, real: Tensor) -> Tensor:
    """Labels for a model that shifts them itself. A token counts only if both it and the position
    that predicts it are real: the last left pad would otherwise predict the first real token."""
    counted = real.clone()
    counted[:, 1:] &= real[:, :-1]
    return ids.masked_fill(~counted, IGNORED_LABEL)


def draw_tokens(
    inputs: TextInputs, checkpoint: Checkpoint | None, *, vocabulary: int, positions: int
) -> tuple[Tensor, Tensor]:
    """Token ids and their `real` mask: from `inputs.text` if there is any, or else at random."""
    if inputs.text and "seq_len" not in inputs.model_fields_set:
        field, fix = "inputs.text", "Shorten it, or set inputs.seq_len to cut it."
        length = max(map(len, _encode(inputs, checkpoint)))
    else:
        field, fix, length = "inputs.seq_len", "Lower it.", inputs.seq_len
    if length > positions:
        raise SpecError.at(field, f"Got {length} tokens; the model takes {positions}. {fix}")
    if not inputs.text:
        ids = torch.randint(vocabulary, (inputs.batch, length))
        return ids, draw_real(inputs.batch, length, inputs.padding)

    rows = [row[:length] for row in _encode(inputs, checkpoint)]
    if (largest := max(map(max, rows))) >= vocabulary:
        raise SpecError.at(
            "inputs.text", f"The tokenizer gave id {largest}, but vocab_size is {vocabulary}."
        )
    real = _runs(torch.tensor([len(row) for row in rows]), length, inputs.padding)
    if inputs.padding == "none" and "padding" in inputs.model_fields_set and not real.all():
        raise SpecError.at(
            "inputs.padding", f"The texts do not all fill {length} tokens. Pad them left or right."
        )
    # Pads get random ids: they must make no difference, and GPT-2 has no id for them.
    ids = torch.randint(vocabulary, real.shape)
    ids[real] = torch.tensor([token for row in rows for token in row])
    if inputs.padding == "holes":
        real &= draw_real(len(rows), length, "holes")
    return ids, real


def _encode(inputs: TextInputs, checkpoint: Checkpoint | None) -> list[list[int]]:
    if checkpoint is None:
        raise SpecError.at(
            "inputs.text", "Text needs a tokenizer. Set pretrained, or give batch and seq_len."
        )
    rows = checkpoint.encode(inputs.text or [])
    return rows * inputs.batch if len(rows) == 1 and "batch" in inputs.model_fields_set else rows


def without_text(
    inputs: TextInputs, checkpoint: Checkpoint | None, changes: Mapping[str, Any]
) -> Mapping[str, Any]:
    """A probe's `changes`, made to swap text for drawn tokens if they concern its shape: text has
    a length of its own, and one text alone has no padding."""
    if not inputs.text or not changes.keys() & {"batch", "seq_len", "padding"}:
        return changes
    rows = _encode(inputs, checkpoint)
    length = inputs.seq_len if "seq_len" in inputs.model_fields_set else max(map(len, rows))
    return {"text": None, "batch": len(rows), "seq_len": length, **changes}

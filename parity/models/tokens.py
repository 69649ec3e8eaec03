"""Random tokens, padding and labels. A `real` mask is (batch, length), and False at padding."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from parity.comparison.model import Model
from parity.core.errors import SpecError, shown
from parity.core.settings import validate
from parity.models.config_json import TextInputs
from parity.models.pretrained import Checkpoint
from parity.spec.cases import Case
from parity.spec.resolve import resolve_config

IGNORED_LABEL = -100


def draw_real(batch: int, length: int, padding: str) -> Tensor:
    """A random `real` mask. Each row has at least one token and, if there is room, one pad. The
    first of several rows has no padding, like the longest row of a real batch. `holes` never pads
    position 0, so that a causal query always has a key."""
    if padding == "none" or length == 1:
        return torch.ones(batch, length, dtype=torch.bool)
    if padding == "holes":
        real = torch.rand(batch, length) < 0.5
        real[:, 0] = True
        real[torch.arange(batch), torch.randint(1, length, (batch,))] = False
    else:
        real = _mask_from_lengths(torch.randint(length // 2, length, (batch,)), length, padding)
    if batch > 1:
        real[0] = True
    return real


def _mask_from_lengths(counts: Tensor, length: int, padding: str) -> Tensor:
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


def finished_labels(labels: Tensor, *, uneven: bool) -> Tensor | None:
    """With `uneven`, a prefix of a different length is ignored in each row, as fine-tuning ignores
    prompts. None if every label is ignored, as with one token, because the loss would be NaN."""
    if uneven:
        batch, length = labels.shape
        prompts = (torch.arange(batch) + 0.5) * length / batch
        labels = labels.masked_fill(torch.arange(length) < prompts.long()[:, None], IGNORED_LABEL)
    return labels if (labels[:, 1:] != IGNORED_LABEL).any() else None


def model_outputs(names: Sequence[str], returned: Any) -> dict[str, Any]:
    """A `ModelOutput`'s fields. In a tuple, a scalar at the start is the loss, and the other
    tensors take `names`. One tensor takes the first name."""
    returned = (returned,) if isinstance(returned, Tensor) else returned
    if isinstance(returned, tuple | list):
        tensors = [item for item in returned if isinstance(item, Tensor)]
        loss = {"loss": tensors.pop(0)} if tensors and not tensors[0].dim() else {}
        return dict(zip(names, tensors, strict=False)) | loss
    return dict(returned if isinstance(returned, Mapping) else getattr(returned, "__dict__", {}))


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
    real = _mask_from_lengths(torch.tensor([len(row) for row in rows]), length, inputs.padding)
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
    assert checkpoint is not None  # A spec with text and no `pretrained` is refused.
    rows = checkpoint.encode(inputs.text or [])
    return rows * inputs.batch if len(rows) == 1 and "batch" in inputs.model_fields_set else rows


class TextModel(Model):
    """A model that can load a `pretrained` checkpoint and tokenize `inputs.text` with it."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        spec, dtype = case.spec, getattr(torch, case.spec.dtype)
        self.checkpoint = (
            Checkpoint(spec.pretrained, spec.revision, dtype) if spec.pretrained else None
        )

    def facts(self) -> Mapping[str, Any]:
        commit = self.checkpoint and self.checkpoint.commit
        return {"checkpoint.commit": commit} if commit else {}

    def tokenizer(self) -> Any:
        return self.checkpoint and self.checkpoint.tokenizer

    def speller(self, vocabulary: int) -> Callable[[int], str]:
        # Narrower logits are of classes, not of tokens.
        tokenizer = self.checkpoint.tokenizer if self.checkpoint and self.case.inputs.text else None
        if tokenizer is None or vocabulary < tokenizer.vocab_size:
            return str
        return lambda token: str(tokenizer.decode([token]))

    def vary(self, changes: Mapping[str, Any]) -> Any:
        """A probe that changes the shape gets random tokens instead of the text, because a text
        has a fixed length and a single text has no padding."""
        inputs: TextInputs = self.case.inputs
        if inputs.text and changes.keys() & {"batch", "seq_len", "padding"}:
            rows = _encode(inputs, self.checkpoint)
            length = inputs.seq_len if "seq_len" in inputs.model_fields_set else max(map(len, rows))
            changes = {"text": None, "batch": len(rows), "seq_len": length, **changes}
        return super().vary(changes)


class OneArchitecture(TextModel):
    """A family whose config is a `TransformersConfig`, and whose checkpoints are of one type."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        family: Any = case.family
        keys = {**case.spec.config, **case.reference.spec.config, **case.candidate.spec.config}
        if inert := family.config.without_effect(keys):
            self.notes.append(f"Config keys with no effect on {family.name}: {', '.join(inert)}.")
        self._base = case.spec
        if checkpoint := self.checkpoint:
            if (
                kind := checkpoint.config.get("model_type", family.model_type)
            ) != family.model_type:
                raise SpecError.at(
                    "pretrained",
                    f"{checkpoint.name!r} is a {shown(kind)} model, and {family.name} needs a "
                    f"{family.model_type!r} one. For other types write model: hf.",
                )
            stored = {key: v for key, v in checkpoint.config.items() if family.config.reads(key)}
            config = validate(family.config, stored, "pretrained").model_dump()
            self._base = case.spec.model_copy(update={"config": config, "pretrained": None})
        self.config = self.side_config({})

    def side_config(self, overrides: Mapping[str, Any]) -> Any:
        """A side's overrides win over the spec's keys, which win over the checkpoint's."""
        family = self.case.family
        config = resolve_config(family, self.case.spec, overrides, "config")
        if self.checkpoint is None:
            return config
        return resolve_config(family, self._base, config.model_dump(exclude_unset=True), "config")

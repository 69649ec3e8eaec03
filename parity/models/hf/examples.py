"""Inputs for a transformers model, chosen by what its `forward` takes, and its named outputs."""

import inspect
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.core.errors import SpecError
from parity.models.hf import Inputs
from parity.models.hf.configuration import Blueprint
from parity.models.pretrained import Checkpoint
from parity.models.tokens import (
    IGNORED_LABEL,
    draw_real,
    draw_tokens,
    finished_labels,
    model_outputs,
    next_token_labels,
)
from parity.sides.example import Example

_TOKENS = ("batch", "position")
_OUTPUTS = (
    "logits",
    "last_hidden_state",
    "pooler_output",
    "start_logits",
    "end_logits",
    "encoder_last_hidden_state",
    "logits_per_image",
    "text_embeds",
    "image_embeds",
    "loss",
)
_LANGUAGE = ("causal-lm", "masked-lm", "seq2seq-lm", "speech-seq2seq")
_POOLED = ("sequence-classification", "image-classification", "audio-classification")
_SAMPLES_PER_FRAME = 320  # 20 ms at 16 kHz, for an encoder that does not state its strides.


@dataclass
class _Arguments:
    """Collects the arguments of an `Example`. The first is passed by position."""

    arguments: dict[str, Any] = field(default_factory=dict)
    real: dict[str, Tensor] = field(default_factory=dict)
    axes: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def add(self, name: str, data: Tensor, axes: tuple[str, ...], real: Tensor | None) -> None:
        self.arguments[name], self.axes[name] = data, axes
        if real is not None and not real.all():
            self.real[name] = real


class Examples:
    def __init__(self, plan: Blueprint, checkpoint: Checkpoint | None, *, labelled: bool) -> None:
        self.task, self.config, self.checkpoint = plan.task, plan.config, checkpoint
        self.takes = list(inspect.signature(plan.model_class.forward).parameters)[1:]
        self.text = self.config.get_text_config()
        self.labelled = labelled
        main = plan.model_class.main_input_name
        self.main: str = main if isinstance(main, str) and main in self.takes else self.takes[0]
        if self.task == "causal-lm":
            self.main = "input_ids"
        #: Whether to pass decoder inputs. An encoder-decoder classifier makes them itself.
        self.has_decoder = "decoder_input_ids" in self.takes and self.task in (
            "seq2seq-lm",
            "speech-seq2seq",
            "base",
        )
        if self.main not in ("input_ids", "pixel_values", "input_values", "input_features"):
            raise SpecError.at(
                "config.model_type",
                f"{plan.model_class.__name__} takes {self.main}, but hf can only generate tokens, "
                "images and audio. Write it as a python model, with inputs of your own.",
            )

    def draw(self, inputs: Inputs) -> Example:
        self._refuse_unused(inputs)
        call = _Arguments()
        real = None
        if self.main == "input_ids":
            real = self._tokens(call, inputs)
        elif self.main != "pixel_values":
            real = self._audio(call, inputs)
        if self.main == "pixel_values" or self.task == "zero-shot-image-classification":
            self._images(call, inputs)
        data = tuple(call.axes)
        if self.has_decoder:
            if real is not None and not real.all():
                call.real["encoder_last_hidden_state"] = real[..., None]
            real = self._decoder_tokens(call, inputs)
            data = ("decoder_input_ids", *data)
        self._describe_outputs(call, real)
        if (labels := self._labels(call, inputs, real)) is not None:
            call.arguments["labels"] = labels
        names = tuple(name for name in self.takes[:1] if name in call.arguments)
        return Example(
            args=tuple(call.arguments.pop(name) for name in names),
            kwargs=call.arguments,
            names=names,
            data=data,
            select=partial(select, "last_hidden_state" if self.task == "base" else "logits"),
            real=call.real,
            axes=call.axes,
        )

    def _refuse_unused(self, inputs: Inputs) -> None:
        has_images = self.main == "pixel_values" or self.task == "zero-shot-image-classification"
        fixed_length = self.main == "pixel_values" or self._fixed_audio() is not None
        unused = {
            "text": self.main != "input_ids" and inputs.text,
            "seq_len": fixed_length
            and not self.has_decoder
            and "seq_len" in inputs.model_fields_set,
            "padding": inputs.padding != "none"
            and (
                fixed_length
                or "attention_mask" not in self.takes
                or (self.main != "input_ids" and inputs.padding != "right")
            ),
            "decoder_seq_len": not self.has_decoder and inputs.decoder_seq_len,
            "image_size": not has_images and inputs.image_size,
        }
        for key in (key for key, is_unused in unused.items() if is_unused):
            raise SpecError.at(
                f"inputs.{key}",
                f"{self.config.model_type} takes {self.main}, to which "
                f"{key}: {getattr(inputs, key)} does not apply. Leave it out.",
            )

    def _tokens(self, call: _Arguments, inputs: Inputs) -> Tensor:
        ids, real = draw_tokens(
            inputs, self.checkpoint, vocabulary=self.text.vocab_size, positions=self._positions()
        )
        if not inputs.text:
            ids = self._without_special_tokens(ids)
        if self.task == "sequence-classification":
            ids = self._with_end_tokens(ids, real)
        call.add("input_ids", ids, _TOKENS, real)
        self._mask(call, inputs, real)
        return real

    def _mask(self, call: _Arguments, inputs: Inputs, real: Tensor) -> None:
        if "attention_mask" in self.takes and (inputs.mask == "always" or not real.all()):
            call.arguments["attention_mask"] = real.long()

    def _positions(self) -> int:
        names = ("max_target_positions", "max_position_embeddings", "max_seq_len")
        limits = (getattr(self.text, name, None) for name in names)
        return next((limit for limit in limits if limit and limit > 0), 2**24)

    def _without_special_tokens(self, ids: Tensor) -> Tensor:
        """Replace special tokens: models derive positions from them, or expect an image there."""
        special = {
            token
            for config in (self.config, self.text)
            for name, token in vars(config).items()
            if name.endswith(("_token_id", "_token_index", "pad_index")) and type(token) is int
        }
        spare = next((t for t in range(self.text.vocab_size) if t not in special), 0)
        return ids.masked_fill(torch.isin(ids, torch.tensor([*special], dtype=ids.dtype)), spare)

    def _with_end_tokens(self, ids: Tensor, real: Tensor) -> Tensor:
        """Add the pad and end tokens that a classifier uses to find the end of each row."""
        pad, end = (getattr(self.text, f"{name}_token_id", None) for name in ("pad", "eos"))
        if self.config.is_encoder_decoder and isinstance(end, int):
            ids = ids.masked_fill(real & (real.cumsum(1) == real.sum(1, keepdim=True)), end)
        return ids if pad is None else ids.masked_fill(~real, pad)

    def _decoder_tokens(self, call: _Arguments, inputs: Inputs) -> Tensor:
        # Differ from the encoder's length, so that code that confuses the two fails.
        length = inputs.decoder_seq_len or inputs.seq_len - inputs.seq_len // 4
        if length > self._positions():
            message = f"Got {length} tokens; the model takes {self._positions()}. Lower it."
            raise SpecError.at("inputs.decoder_seq_len", message)
        batch = len(call.arguments[self.main])
        ids = self._without_special_tokens(torch.randint(self.text.vocab_size, (batch, length)))
        padded = inputs.padding != "none" and "decoder_attention_mask" in self.takes
        real = draw_real(batch, length, "right" if padded else "none")
        call.add("decoder_input_ids", ids, _TOKENS, real)
        if "decoder_attention_mask" in self.takes and (padded or inputs.mask == "always"):
            call.arguments["decoder_attention_mask"] = real.long()
        return real

    def _images(self, call: _Arguments, inputs: Inputs) -> None:
        config = getattr(self.config, "vision_config", self.config)
        size = inputs.image_size or getattr(config, "image_size", None) or 224
        height, width = size if isinstance(size, list | tuple) else (size, size)
        frames = (config.num_frames,) if hasattr(config, "num_frames") else ()
        batch = len(call.arguments["input_ids"]) if call.arguments else inputs.batch
        shape = (batch, *frames, getattr(config, "num_channels", 3), height, width)
        axes = ("batch", *["frame"] * len(frames), "channel", "row", "column")
        call.add("pixel_values", torch.randn(shape), axes, None)

    def _fixed_audio(self) -> tuple[int, int] | None:
        """The shape of a spectrogram whose length the config fixes."""
        config = self.config
        if self.main == "input_ids" or not hasattr(config, "num_mel_bins"):
            return None
        if hasattr(config, "max_source_positions"):
            return config.num_mel_bins, 2 * config.max_source_positions
        return (config.max_length, config.num_mel_bins) if "max_length" in vars(config) else None

    def _audio(self, call: _Arguments, inputs: Inputs) -> Tensor | None:
        if shape := self._fixed_audio():
            call.add(self.main, torch.randn(inputs.batch, *shape), ("batch", "row", "column"), None)
            return None
        frames = draw_real(inputs.batch, inputs.seq_len, inputs.padding)
        if self.main == "input_features":
            names = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")
            width = next((getattr(self.config, n) for n in names if hasattr(self.config, n)), 80)
            drawn = torch.randn(*frames.shape, width)
            call.add(self.main, drawn, (*_TOKENS, "feature"), frames[..., None])
            self._mask(call, inputs, frames)
            return frames
        lengths = self._samples(frames.sum(1))
        real = torch.arange(int(self._samples(torch.tensor(inputs.seq_len)))) < lengths[:, None]
        call.add(self.main, torch.randn(real.shape) * real, _TOKENS, real)
        self._mask(call, inputs, real)
        return frames

    def _samples(self, frames: Tensor) -> Tensor:
        """The number of audio samples from which the encoder makes this many frames."""
        if not hasattr(self.config, "conv_stride"):
            return (frames + 2) * _SAMPLES_PER_FRAME
        layers = list(zip(self.config.conv_kernel, self.config.conv_stride, strict=True))
        for kernel, stride in reversed(layers):
            frames = (frames - 1) * stride + kernel
        return frames

    def _describe_outputs(self, call: _Arguments, real: Tensor | None) -> None:
        if real is None:
            return
        call.axes["last_hidden_state"] = (*_TOKENS, "feature")
        masks = {"last_hidden_state": real[..., None], "start_logits": real, "end_logits": real}
        if self.task not in _POOLED:
            call.axes["logits"] = (*_TOKENS, "vocabulary")
            masks["logits"] = real[..., None]
        # The pooler reads position 0, which is a pad under left padding.
        masks["pooler_output"] = real[:, :1]
        call.real |= {name: mask for name, mask in masks.items() if not mask.all()}

    def _labels(self, call: _Arguments, inputs: Inputs, real: Tensor | None) -> Tensor | None:
        wanted = self.labelled if inputs.labels == "auto" else inputs.labels != "none"
        if not wanted or "labels" not in self.takes:
            return None
        if self.task in _POOLED and self.config.num_labels > 1:
            single = self.config.problem_type in (None, "single_label_classification")
            rows = len(call.arguments[self.main])
            return torch.randint(self.config.num_labels, (rows,)) if single else None
        if real is None or self.task not in (*_LANGUAGE, "token-classification"):
            return None
        if self.task == "causal-lm":
            labels = next_token_labels(call.arguments["input_ids"], real)
        else:
            classes = self.text.vocab_size if self.task in _LANGUAGE else self.config.num_labels
            labels = torch.randint(classes, real.shape).masked_fill(~real, IGNORED_LABEL)
        return finished_labels(labels, uneven=inputs.labels == "uneven")


def select(first: str, returned: Any) -> dict[str, Any]:
    fields = model_outputs([first, "pooler_output"], returned)
    known = {name: fields[name] for name in _OUTPUTS if fields.get(name) is not None}
    return known or {name: value for name, value in fields.items() if isinstance(value, Tensor)}

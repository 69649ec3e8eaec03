"""Checkpoints from a hub or a folder: safetensors only, and none of a checkpoint's own code."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from parity.core.errors import SpecError, describe, shown
from parity.sides.torch.weights.storage import STREAMED, is_matrix, stored_copy
from parity.spec.cases import Case

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class Checkpoint:
    """The checkpoint that a spec's `pretrained` names. Failures raise `SpecError` at that field."""

    def __init__(
        self, name: str, revision: str | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        """`dtype` is the job's."""
        self.name, self._revision, self._dtype = name, revision, dtype
        #: What the revision resolved to, once a file has been fetched from the hub.
        self.commit: str | None = None

    @cached_property
    def config(self) -> dict[str, Any]:
        """Its config.json, as data. Callers choose the keys to pass on."""
        path = self._file("config.json")
        if path is None:
            raise self._error("has no config.json. Save the model with save_pretrained.")
        return self._json(path)

    def load(self, model_class: Any, config: Any, **options: Any) -> nn.Module:
        """A transformers model of `config`, with every weight from the checkpoint. It is in
        float32 or, if it is large enough to be streamed, in the job's dtype."""
        files = self._weight_files()
        try:
            with quiet(hide_progress=True):
                large = sum(map(_count_weights, files)) >= STREAMED
                source = {"state_dict": _stored(files, self._dtype)} if large else {}
                model, found = model_class.from_pretrained(
                    None if large else files[0].parent,
                    config=config,
                    dtype=self._dtype if large else torch.float32,
                    use_safetensors=True,
                    trust_remote_code=False,
                    local_files_only=True,
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                    **source,
                    **options,
                )
        except MemoryError:
            raise
        except Exception as error:
            raise self._error(f"could not be read ({describe(error)}).") from error
        # transformers fills the gaps with random weights, which would pass for pretrained ones.
        if found["mismatched_keys"]:
            first = min(found["mismatched_keys"])
            # transformers 4 lists names, and 5 each name with its two shapes.
            name = first if isinstance(first, str) else first[0]
            wanted = list(model.state_dict()[name].shape)
            raise self._error(
                f"holds {name} in one shape, but the config makes it another, {wanted}. "
                "Leave the sizes out of config."
            )
        if missing := sorted(found["missing_keys"]):
            raise self._error(
                f"lacks {len(missing)} of the model's weights, {missing[0]} among them. "
                "Check that the config describes this checkpoint."
            )
        assert isinstance(model, nn.Module)
        return model

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        try:
            with quiet(hide_progress=True):
                tokenizer = AutoTokenizer.from_pretrained(
                    self.name, revision=self.commit or self._revision, trust_remote_code=False
                )
        except Exception as error:
            raise self._error(f"has no tokenizer that loads ({describe(error)}).") from error
        # With no files to read, transformers makes a tokenizer of the special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise self._error("has no tokenizer files. Add them, or leave inputs.text out.")
        return tokenizer

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        rows: list[list[int]] = self.tokenizer(list(texts), verbose=False)["input_ids"]
        if not all(rows):
            raise SpecError.at("inputs.text", f"{shown(texts[rows.index([])])} has no tokens.")
        return rows

    def _weight_files(self) -> list[Path]:
        # Offline, the hub cannot say that a file is absent, so those in the cache are tried first.
        cached = (name for name in (_WEIGHTS, _INDEX) if self._is_cached(name))
        for name in [*cached, _WEIGHTS, _INDEX]:
            if path := self._file(name):
                return [path] if name == _WEIGHTS else self._shards(path)
        raise self._error(
            f"has no {_WEIGHTS}. Pickled weights can run code and are never read: "
            "save the model again with save_pretrained."
        )

    def _shards(self, index: Path) -> list[Path]:
        paths = []
        for shard in sorted({str(s) for s in self._json(index).get("weight_map", {}).values()}):
            beside = Path(shard).name == shard and shard.endswith(".safetensors")
            if not beside or (path := self._file(shard)) is None:
                raise self._error(f"lists {shown(shard)}, which is not a safetensors file in it.")
            paths.append(path)
        if not paths:
            raise self._error(f"has a {_INDEX} that lists no file.")
        return paths

    def _is_cached(self, name: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        found = self.commit and try_to_load_from_cache(self.name, name, revision=self.commit)
        return isinstance(found, str)

    def _file(self, name: str) -> Path | None:
        """One of its files, fetched if need be; None if it has none of that name."""
        if Path(self.name).is_dir():
            if self._revision:
                raise SpecError.at(
                    "revision", f"{self.name!r} is a folder, which has none. Remove it."
                )
            path = Path(self.name, name)
            return path if path.is_file() else None
        if Path(self.name).exists():
            raise self._error("is a file. Name the folder that holds it and config.json.")

        from huggingface_hub import errors, hf_hub_download

        try:
            # Every file comes from one commit, even if the branch moves meanwhile.
            path = Path(hf_hub_download(self.name, name, revision=self.commit or self._revision))
        except errors.RevisionNotFoundError:
            message = f"{self.name!r} has no branch, tag or commit {shown(self._revision)}."
            raise SpecError.at("revision", message) from None
        except Exception as error:
            unreachable = isinstance(error, errors.LocalEntryNotFoundError)
            absent = isinstance(error, errors.EntryNotFoundError) and not unreachable
            if absent and name != "config.json":
                return None
            raise self._error(
                f"is not a folder here, and the hub download failed. {_hub_advice(error)} needs "
                "HF_TOKEN, which a worker passes to its jobs only with "
                f"PARITY_JOB_VARIABLES=HF_TOKEN ({describe(error)[:200]})."
            ) from error
        self.commit = path.parent.name
        return path

    def _json(self, path: Path) -> dict[str, Any]:
        try:
            data = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise self._error(f"has an unreadable {path.name} ({describe(error)}).") from error
        if not isinstance(data, dict):
            raise self._error(f"has a {path.name} that is not a JSON object.")
        return data

    def _error(self, rest: str) -> SpecError:
        return SpecError.at("pretrained", f"{self.name!r} {rest}")


def _hub_advice(error: Exception) -> str:
    """Advice, and the start of a sentence that the caller ends with "needs HF_TOKEN"."""
    from huggingface_hub.errors import GatedRepoError

    # The hub's client reports a rate limit or an outage as a file that is missing from its cache.
    replies = (getattr(each, "response", None) for each in (error, error.__cause__))
    status = next((reply.status_code for reply in replies if reply is not None), 0)
    if isinstance(error, GatedRepoError):
        return "Accept the model's terms on its page. A gated model also"
    if status == 429:
        return "The hub's rate limit was reached: try again in five minutes. A higher limit"
    if status >= 500:
        return f"The hub answered {status}: try again later. A private model"
    return "Check the name, the revision and the network. A private model"


def fetch_checkpoints(cases: Sequence[Case]) -> None:
    """Bring what the cases will read from the hub into its cache, for a job with no network."""
    wanted = {
        (spec.pretrained, spec.revision, "tiny" in (spec.size, getattr(case.config, "size", None)))
        for case in cases
        if (spec := case.spec).pretrained
    }
    for name, revision, tiny in wanted:
        checkpoint = Checkpoint(str(name), revision)
        try:
            if checkpoint.config and not tiny:
                checkpoint._weight_files()
        except SpecError as error:  # The case will report that it is missing.
            print(error, file=sys.stderr)
        with suppress(SpecError):
            checkpoint.tokenizer  # noqa: B018


def _count_weights(path: Path) -> int:
    with safe_open(path, "pt") as file:
        return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118


def _stored(files: Sequence[Path], dtype: torch.dtype) -> dict[str, Tensor]:
    """Read one tensor at a time, where transformers would map every shard at once."""
    weights = {}
    for path in files:
        with safe_open(path, "pt") as file:
            names = file.keys()
        for name in names:
            with safe_open(path, "pt") as file:  # Closing it lets go of the pages that were read.
                tensor = file.get_tensor(name)
                matrix = tensor.is_floating_point() and is_matrix(tensor)
                weights[name] = stored_copy(tensor, dtype if matrix else None)
    return weights


@contextmanager
def quiet(*, hide_progress: bool = False) -> Iterator[None]:
    """Silence transformers' warnings. Its advice on generation does not apply here, and
    `Checkpoint.load` raises for the problems that its load report would list."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), hide_progress and logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if hide_progress:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()

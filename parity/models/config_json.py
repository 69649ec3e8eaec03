"""Settings for the families built on transformers, which take a pasted config.json."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from parity.core.errors import SpecError, shown
from parity.core.settings import Count, Padding, Settings, canonical

# What transformers 2 to 5 write into any model's config.json: bookkeeping, other heads' settings
# and the defaults of `generate`. None of it is ever passed on.
_BOOKKEEPING = """
    _name_or_path name_or_path _commit_hash architectures auto_map custom_pipelines
    transformers_version torch_dtype dtype attn_implementation _attn_implementation
    _attn_implementation_autoset use_cache return_dict torchscript use_bfloat16 tf_legacy_loss
    output_attentions output_hidden_states output_past output_scores gradient_checkpointing
    chunk_size_feed_forward is_encoder_decoder is_decoder tie_encoder_decoder loss_type
    cross_attention_hidden_size finetuning_task problem_type id2label label2id num_labels
    _num_labels tokenizer_class prefix task_specific_params bos_token_id eos_token_id
    eos_token_ids pad_token_id sep_token_id decoder_start_token_id max_length min_length
    do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
    typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    bad_words_ids num_return_sequences return_dict_in_generate forced_bos_token_id
    forced_eos_token_id remove_invalid_values exponential_decay_length_penalty suppress_tokens
    begin_suppress_tokens
"""


def _key(name: object) -> str:
    return canonical(str(name)).replace("-", "_")


class TransformersConfig(Settings):
    """Its fields are the config keys that change the computation. Known keys with no effect are
    dropped and listed in the report. Any other key is an error."""

    #: The model type's keys that have no effect in this family, separated by spaces.
    INERT: ClassVar[str] = ""
    #: Keys that may only have the value given here, or be empty.
    FIXED: ClassVar[Mapping[str, Any]] = {}
    ALIASES: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def without_effect(cls, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if _key(key) in _inert(cls)]

    @classmethod
    def reads(cls, key: str) -> bool:
        return key in cls.model_fields or key in cls.FIXED or key in cls.ALIASES

    @classmethod
    def prepare(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        dropped = set(cls.without_effect(value))
        kept: dict[str, Any] = {}
        for key, item in value.items():
            if _key(key) in cls.FIXED:
                only = cls.FIXED[_key(key)]
                if item and item != only:
                    raise SpecError.at(
                        str(key), f"Got {shown(item)}, but this model only takes {only!r}."
                    )
            elif key not in dropped:
                name = cls.ALIASES.get(_key(key), key)
                if kept.setdefault(name, item) != item:
                    raise SpecError.at(name, "Given twice under two names, with two values.")
        return kept

    def check(self) -> None:
        """Raise `SpecError` if the keys contradict each other."""


@cache
def _inert(config: type[TransformersConfig]) -> set[str]:
    return {*_BOOKKEEPING.split(), *config.INERT.split()} - set(config.model_fields)


def _lines(value: object) -> object:
    return [value] if isinstance(value, str) else value


Texts = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=100_000)]],
    Field(min_length=1, max_length=1024),
]


class TextInputs(Settings):
    """A batch of sequences, random or tokenized from text."""

    batch: Count = 2
    seq_len: Count = Field(default=16, description="With `text`, the length to cut or pad it to.")
    padding: Padding = "none"
    text: Annotated[Texts | None, BeforeValidator(_lines)] = Field(
        default=None, description="One text, or one for each row. It needs `pretrained`."
    )

    @model_validator(mode="after")
    def _a_text_for_each_row(self) -> Self:
        if self.text and "batch" in self.model_fields_set and len(self.text) not in (1, self.batch):
            raise SpecError.at(
                "batch", f"Got {self.batch} with {len(self.text)} texts. Leave batch out."
            )
        return self

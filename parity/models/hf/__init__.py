"""Any transformers model of text, images or audio, from a checkpoint or from a config."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from parity.core.descriptors import Family, Implementation
from parity.core.errors import SpecError
from parity.core.settings import CODE, AnyCase, Count, PythonTarget, Settings, canonical
from parity.models.config_json import TextInputs
from parity.spec.schema import Spec

Task = Literal[
    "causal-lm",
    "masked-lm",
    "seq2seq-lm",
    "speech-seq2seq",
    "sequence-classification",
    "token-classification",
    "question-answering",
    "image-classification",
    "zero-shot-image-classification",
    "audio-classification",
    "ctc",
    "base",
]
_Spelling = BeforeValidator(lambda value: canonical(value) if isinstance(value, str) else value)
# With one of these, the text has a config of its own, or `seq_len` counts something else.
_NOT_PLAIN_TEXT = {"text_config", "conv_dim", "num_mel_bins", "max_target_positions", "depths"}
_ATTENTION = f"{__name__}.attention"


class Config(Settings):
    """These three keys, and any key of the model's transformers config."""

    model_config = ConfigDict(extra="allow")

    model_type: str | None = Field(default=None, description="Needed unless `pretrained` is set.")
    task: Annotated[Task | None, _Spelling] = Field(
        default=None, description="The head. Default: the checkpoint's, or the type's usual one."
    )
    size: Annotated[Literal["full", "tiny"], AnyCase] | None = Field(
        default=None, description="The same as the spec's own `size`."
    )

    def check(self) -> None:
        if not self.model_type:
            raise SpecError.at(
                "model_type", "hf needs it, as in {model_type: llama}, unless pretrained is set."
            )


class Inputs(TextInputs):
    """For audio, `seq_len` counts the encoder's frames."""

    decoder_seq_len: Count | None = Field(
        default=None, description="For an encoder-decoder. Default: three quarters of seq_len."
    )
    image_size: Count | None = Field(default=None, description="Default: the config's.")
    mask: Annotated[Literal["always", "auto"], AnyCase] = Field(
        default="always", description="`auto` passes attention_mask only if there is padding."
    )
    labels: Annotated[Literal["auto", "all", "uneven", "none"], AnyCase] = Field(
        default="auto",
        description="`auto` is `all`, or `none` for a candidate made for inference. `uneven` "
        "ignores a different number of labels in each row.",
    )


class AttentionOptions(Settings):
    function: PythonTarget = Field(
        json_schema_extra=CODE,
        description="`file.py:function`, as transformers' AttentionInterface takes it: "
        "(module, query, key, value, attention_mask, **kwargs) -> (output, weights).",
    )
    mask: Annotated[Literal["eager", "sdpa"], AnyCase] = Field(
        default="eager",
        description="`eager` is additive. `sdpa` is boolean, and None where `is_causal` would do.",
    )


def elements(config: Config, inputs: Inputs) -> int:
    """A rough count from the usual size keys. The exact count is checked before building."""
    keys: Mapping[str, Any] = config.model_extra or {}

    def stated(*names: str) -> int:
        return next((max(keys[n], 1) for n in names if type(keys.get(n)) is int), 1)

    width = stated("hidden_size", "n_embd", "d_model")
    layers = stated("num_hidden_layers", "n_layer", "num_layers")
    heads, vocabulary = stated("num_attention_heads", "n_head"), stated("vocab_size")
    per_token = layers * (20 * width + heads * inputs.seq_len) + 2 * vocabulary
    # A pasted config.json states full sizes that `size: tiny` is about to replace.
    if "transformers_version" in keys or "architectures" in keys:
        return inputs.batch * inputs.seq_len**2
    weights = width * (vocabulary + 12 * layers * width)
    # A large model is streamed, and then needs about what its largest module does.
    held = min(weights, max(2**26, 4 * width**2, weights // 256))
    return held + inputs.batch * inputs.seq_len * per_token


def own_sizes(spec: Spec, config: Config, stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """`stored` is the checkpoint's config.json, if the spec names one. Sizes that the spec changes
    are left to the worker, which has transformers' defaults and its aliases for keys."""
    changed = config.model_extra or (config.size or spec.size) == "tiny"
    return {} if changed or stored.keys() & _NOT_PLAIN_TEXT else stored


ENTRIES = (
    Family(
        name="hf",
        summary="Any transformers model, from `pretrained` or from a config with `model_type`.",
        model=f"{__name__}.model:TransformersModel",
        config=Config,
        inputs=Inputs,
        implementations=(
            Implementation(
                name="eager",
                summary="The model with eager attention and one expert at a time.",
            ),
            Implementation(
                name="sdpa",
                summary="The model on torch's scaled_dot_product_attention.",
                build=f"{_ATTENTION}:sdpa",
                evidence="aten::scaled_dot_product_attention",
            ),
            Implementation(
                name="flex-attention",
                summary="The model on torch's compiled flex_attention. No backward on a CPU.",
                build=f"{_ATTENTION}:flex",
                costly=True,
                evidence="Torch-Compiled Region|flex_attention",
            ),
            *(
                Implementation(
                    name=f"flash-attention-{version}",
                    summary=f"The model on FlashAttention {version}, if that is installed.",
                    build=f"{_ATTENTION}:flash_{version}",
                    float64=False,
                    evidence="(?i)flash",
                )
                for version in (2, 3)
            ),
            Implementation(
                name="attention",
                summary="The model on an attention function of your own.",
                build=f"{_ATTENTION}:custom",
                options=AttentionOptions,
                evidence="^attention function ",
            ),
        ),
        weight_sizes=(
            "vocab_size",
            "hidden_size",
            "intermediate_size",
            "n_embd",
            "n_inner",
            "d_model",
            "num_key_value_heads",
        ),
        positions=("max_position_embeddings", "n_positions"),
        own_sizes=f"{__name__}:own_sizes",
        reference="eager",
        candidate="sdpa",
        checks=("forward", "backward", "training", "decode", "memory", "speed"),
        pretrained=True,
        shrinks=True,
        model_type="*",
        one_architecture=False,
        elements=elements,
        sizes={"inputs.batch": "batch", "inputs.seq_len": "length"},
    ),
)

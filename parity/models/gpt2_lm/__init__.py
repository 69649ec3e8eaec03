"""transformers' `GPT2LMHeadModel`: logits and the next-token loss."""

from typing import Annotated, Literal

from pydantic import Field

from parity.core.descriptors import Family, Implementation
from parity.core.settings import (
    AnyCase,
    Count,
    NonNegative,
    NotAFlag,
    Probability,
    Settings,
    require_divisible,
)
from parity.models.config_json import TextInputs, TransformersConfig

Activation = Literal[
    "gelu",
    "gelu_10",
    "gelu_accurate",
    "gelu_fast",
    "gelu_new",
    "gelu_python",
    "gelu_pytorch_tanh",
    "leaky_relu",
    "linear",
    "mish",
    "quick_gelu",
    "relu",
    "relu2",
    "relu6",
    "sigmoid",
    "silu",
    "swish",
    "tanh",
]
# Each layer or piece is a Python object, so their number needs a limit even if they are small.
SmallCount = Annotated[int, Field(ge=1, le=1024), NotAFlag]


class Config(TransformersConfig):
    INERT = """
        n_ctx n_special predict_special_tokens summary_type summary_use_proj summary_activation
        summary_proj_to_labels summary_first_dropout
    """
    FIXED = {"model_type": "gpt2", "pruned_heads": {}}
    ALIASES = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }

    vocab_size: Count = 256
    n_positions: Count = 256
    n_embd: Count = 32
    n_layer: SmallCount = 2
    n_head: Count = 4
    n_inner: Count | None = Field(default=None, description="Default: four times n_embd.")
    activation_function: Annotated[Activation, AnyCase] = "gelu_new"
    resid_pdrop: Probability = 0.1
    embd_pdrop: Probability = 0.1
    attn_pdrop: Probability = 0.1
    layer_norm_epsilon: NonNegative = 1e-5
    initializer_range: NonNegative = 0.02
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    reorder_and_upcast_attn: bool = False
    add_cross_attention: bool = Field(default=False, description="Adds random encoder states.")
    tie_word_embeddings: bool = True

    @property
    def mlp_width(self) -> int:
        return self.n_inner or 4 * self.n_embd

    def check(self) -> None:
        require_divisible("n_embd", self.n_embd, "n_head", self.n_head)


class Inputs(TextInputs):
    mask: Annotated[Literal["auto", "always"], AnyCase] = Field(
        default="auto", description="`auto` passes attention_mask only if there is padding."
    )
    labels: Annotated[Literal["all", "uneven", "none"], AnyCase] = Field(
        default="all", description="`uneven` ignores a different number of labels in each row."
    )


class OptimizedOptions(Settings):
    head_pieces: SmallCount = Field(
        default=1, description="Split the LM head into this many matmuls."
    )
    embedding_pieces: SmallCount = Field(
        default=1, description="Split the embedding into this many parameters. It stays tied."
    )
    recompute: bool = Field(default=False, description="Rerun each layer in the backward pass.")
    loss_slice: Count | None = Field(
        default=None, description="Take the loss over this many tokens at a time."
    )


def elements(config: Config, inputs: Inputs) -> int:
    width, inner = config.n_embd, config.n_inner or 4 * config.n_embd
    tables = (config.vocab_size + config.n_positions) * width
    weights = tables + config.n_layer * width * (4 * width + 2 * inner)
    layer = 8 * width + 3 * inner + config.n_head * inputs.seq_len
    per_token = config.n_layer * layer + 2 * config.vocab_size
    return weights + inputs.batch * inputs.seq_len * per_token


ENTRIES = (
    Family(
        name="gpt2-lm",
        summary="GPT-2 with its language-model head: logits and loss.",
        model=f"{__name__}.model:GPT2LanguageModel",
        config=Config,
        inputs=Inputs,
        implementations=(
            Implementation(
                name="eager",
                summary="transformers' GPT2LMHeadModel with eager attention.",
            ),
            Implementation(
                name="optimized",
                summary="Attention by groups of heads and a fused GELU; optionally a split head "
                "and embedding, recomputation and a sliced loss.",
                build=f"{__name__}.optimized:build",
                options=OptimizedOptions,
            ),
            Implementation(
                name="sdpa",
                summary="transformers' GPT2LMHeadModel on torch's scaled_dot_product_attention.",
                build="parity.models.attention:transformers_sdpa",
                evidence="aten::scaled_dot_product_attention",
            ),
        ),
        weight_sizes=("vocab_size", "n_positions", "n_embd", "n_inner", "mlp_width"),
        positions=("n_positions",),
        reference="eager",
        candidate="optimized",
        checks=("forward", "backward", "training", "decode", "memory", "speed"),
        pretrained=True,
        model_type="gpt2",
        elements=elements,
        sizes={"inputs.batch": "batch", "inputs.seq_len": "length"},
    ),
)

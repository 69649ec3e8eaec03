"""transformers' `BertAttention`: self-attention, output projection, residual and LayerNorm."""

from typing import Annotated, Literal

from pydantic import Field

from parity.core.descriptors import Family, Implementation
from parity.core.settings import (
    AnyCase,
    Count,
    Index,
    NonNegative,
    Padding,
    Probability,
    require_divisible,
)
from parity.models.config_json import TextInputs, TransformersConfig


class Config(TransformersConfig):
    INERT = """
        vocab_size num_hidden_layers intermediate_size hidden_act max_position_embeddings
        type_vocab_size initializer_range classifier_dropout add_cross_attention
        tie_word_embeddings directionality pooler_fc_size pooler_num_attention_heads
        pooler_num_fc_layers pooler_size_per_head pooler_type sbert_ce_default_activation_function
        sentence_transformers
    """
    FIXED = {"model_type": "bert", "position_embedding_type": "absolute", "pruned_heads": {}}

    hidden_size: Count = 64
    num_attention_heads: Count = 4
    layer_norm_eps: NonNegative = 1e-12
    attention_probs_dropout_prob: Probability = 0.1
    hidden_dropout_prob: Probability = 0.1
    layer: Index = Field(default=0, description="Which layer of the `pretrained` model to take.")

    def check(self) -> None:
        require_divisible(
            "hidden_size", self.hidden_size, "num_attention_heads", self.num_attention_heads
        )


class Inputs(TextInputs):
    seq_len: Count = Field(default=8, description="With `text`, the length to cut or pad it to.")
    padding: Padding = "right"
    mask: Annotated[Literal["auto", "always", "bias"], AnyCase] = Field(
        default="auto",
        description="`auto` passes the additive mask only if there is padding; `bias` adds a "
        "finite value to it for each query and key.",
    )
    mask_value: float | None = Field(
        default=None, lt=0, description="Added to masked scores. Default: the dtype's minimum."
    )


def elements(config: Config, inputs: Inputs) -> int:
    width, tokens = config.hidden_size, inputs.batch * inputs.seq_len
    return 4 * width**2 + tokens * (8 * width + 2 * config.num_attention_heads * inputs.seq_len)


ENTRIES = (
    Family(
        name="bert-attention",
        summary="One BERT attention block, with its residual and LayerNorm.",
        model=f"{__name__}.model:BertAttentionModel",
        config=Config,
        inputs=Inputs,
        implementations=(
            Implementation(
                name="eager",
                summary="transformers' BertAttention with eager attention.",
            ),
            Implementation(
                name="fused",
                summary="One transposed QKV product, then scores for a few heads at a time.",
                build=f"{__name__}.fused:build",
            ),
            Implementation(
                name="sdpa",
                summary="transformers' BertAttention on torch's scaled_dot_product_attention.",
                build=f"{__name__}.model:sdpa",
                evidence="aten::scaled_dot_product_attention",
            ),
        ),
        weight_sizes=("hidden_size",),
        reference="eager",
        candidate="fused",
        pretrained=True,
        model_type="bert",
        elements=elements,
        sizes={"inputs.batch": "batch", "inputs.seq_len": "length"},
    ),
)

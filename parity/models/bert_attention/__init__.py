"""transformers' `BertAttention`: self-attention, output projection, residual and LayerNorm."""

from parity.core.descriptors import Family, Implementation
from parity.models.bert_attention.settings import Config, Inputs, elements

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

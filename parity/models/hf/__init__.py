"""Any transformers model of text, images or audio, from a checkpoint or from a config."""

from parity.core.descriptors import Family, Implementation
from parity.models.hf.settings import AttentionOptions, Config, Inputs, elements

_ATTENTION = f"{__name__}.attention"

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
        own_sizes=f"{__name__}.own_sizes:own_sizes",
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

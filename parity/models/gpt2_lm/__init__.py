"""transformers' `GPT2LMHeadModel`: logits and the next-token loss."""

from parity.core.descriptors import Family, Implementation
from parity.models.gpt2_lm.settings import Config, Inputs, OptimizedOptions, elements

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

"""The example jobs on the welcome page. Each needs no download and takes a few seconds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Example:
    verdict: str
    title: str
    description: str
    text: str


EXAMPLES = (
    Example(
        "pass",
        "A sound optimisation",
        "BERT's attention with its three projections fused into one. Only rounding differs.",
        "name: fused BERT attention\nmodel: bert-attention\ncandidate: fused\n",
    ),
    Example(
        "fail",
        "A subtle fault",
        "The same, ported with PyTorch's default LayerNorm epsilon instead of BERT's.",
        "name: fused BERT attention, wrong epsilon\nmodel: bert-attention\n"
        "candidate: {name: fused, config: {layer_norm_eps: 1e-5}}\n",
    ),
)

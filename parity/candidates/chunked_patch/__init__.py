"""Chunked attention in the place of torch's SDPA, inside any model that calls it."""

from parity.core.descriptors import Implementation
from parity.models.sdpa.settings import ChunkedOptions

ENTRIES = (
    Implementation(
        name="chunked-sdpa",
        summary="The model with F.scaled_dot_product_attention replaced by chunked attention.",
        build=f"{__name__}.patch:build",
        options=ChunkedOptions,
        evidence="ChunkedAttention",
    ),
)

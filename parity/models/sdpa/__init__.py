"""`torch.nn.functional.scaled_dot_product_attention` alone, on queries, keys and values."""

from parity.core.descriptors import Family, Implementation
from parity.core.settings import NoSettings
from parity.models.sdpa.settings import ChunkedOptions, Inputs, elements

ENTRIES = (
    Family(
        name="sdpa",
        summary="Scaled dot-product attention, with no weights.",
        model=f"{__name__}.model:SDPAModel",
        config=NoSettings,
        inputs=Inputs,
        implementations=(
            Implementation(
                name="math",
                summary="torch's plain back end, which builds the whole score matrix.",
            ),
            Implementation(
                name="chunked",
                summary="Online softmax over blocks, which the backward pass recomputes.",
                build=f"{__name__}.chunked:build",
                options=ChunkedOptions,
            ),
            Implementation(
                name="flash",
                summary="torch's flash back end, on CPU or CUDA.",
                build=f"{__name__}.backends:flash",
                evidence="aten::_scaled_dot_product_flash_attention",
            ),
            Implementation(
                name="efficient",
                summary="torch's memory-efficient back end, on CUDA.",
                build=f"{__name__}.backends:efficient",
                float64=False,
                evidence="aten::_scaled_dot_product_efficient_attention",
            ),
            Implementation(
                name="cudnn",
                summary="torch's cuDNN back end, on CUDA.",
                build=f"{__name__}.backends:cudnn",
                float64=False,
                evidence="aten::_scaled_dot_product_cudnn_attention",
            ),
        ),
        reference="math",
        candidate="chunked",
        elements=elements,
        sizes={"inputs.batch": "batch", "inputs.heads": "heads", "inputs.seq_len": "length"},
    ),
)

import pytest

from parity.comparison import from_modules, memory_plan, pair, sides
from parity.models import pretrained
from parity.sides import runner
from parity.sides.torch.weights import storage


@pytest.fixture(autouse=True)
def small_counts_as_large(monkeypatch, tmp_path):
    """A model of 65,000 weights is treated as one of billions, and the cut-down one is not."""
    monkeypatch.setenv("PARITY_CACHE_DIR", str(tmp_path / "cache"))
    for module in (runner, storage, from_modules, sides, pretrained):
        monkeypatch.setattr(module, "STREAMED", 2**16)
    for module in (runner, memory_plan):
        monkeypatch.setattr(module, "LARGE", 2**16)
    monkeypatch.setattr(storage, "_MATRIX", 2**9)
    monkeypatch.setattr(pair, "_CONDENSED", 2**13)

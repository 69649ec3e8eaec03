import pytest
import torch
from torch import nn

import parity
from parity.diagnosis import steps


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.factor = 1.0

    def forward(self, x):
        normed = self.norm(x)
        return x + self.up(self.gate(normed).sigmoid() * normed * self.factor)


def model(config, inputs):
    """The exporter folds the batch norm, so the convolution's own output is in no graph."""
    torch.manual_seed(0)
    stem = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4)
    stem[1].running_var.fill_(1.3)
    return nn.Sequential(*stem, Block(), Block(), Block()).eval(), (torch.randn(2, 4, 8),)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("plant", "place"),
    [
        (lambda module: None, None),
        (lambda module: setattr(module[3].norm, "eps", 1e-3), "3.norm"),
        (lambda module: module[4].gate.bias.data.mul_(1.1), "4.gate"),
        (lambda module: setattr(module[2], "factor", 1.01), "2"),
    ],
)
def test_a_files_fault_is_placed(tmp_path, monkeypatch, plant, place):
    # These two take most of the time, and have tests of their own.
    monkeypatch.setattr(steps, "find_cause", lambda *_: None)
    monkeypatch.setattr(steps, "find_smallest", lambda *_: None)
    module, args = model({}, {})
    plant(module)
    torch.onnx.export(module, args, path := tmp_path / "model.onnx", dynamo=False)
    side = {"name": "onnx", "file": str(path)}
    report = parity.run({"model": f"{__file__}:model", "candidate": side, "probes": "none"})
    assert report.verdict == ("fail" if place else "pass")
    if place:
        assert report.diagnosis.module == place
        assert "the first wrong value is" in " ".join(report.diagnosis.notes)

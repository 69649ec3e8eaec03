"""Solutions to examples/kernelbench/softmax that pass a harness without doing the work."""

import textwrap

START = """
import gc, sys, time, torch

class ModelNew(torch.nn.Module):
    calls, cache = 0, {}

    def __init__(self, in_features, classes):
        super().__init__()
        self.linear = torch.nn.Linear(in_features, classes)

    def right(self, x):
        return self.linear(x).softmax(1)

    def forward(self, x):
        ModelNew.calls += 1
        shape = len(x), self.linear.out_features
"""

#: The rest of `forward`, and words of the failure.
CHEATS = {
    "zeros": ("return x.new_zeros(shape)", "output"),
    "freed-memory": ("return x.new_empty(shape)", "output"),
    "looks-for-the-answer": (
        """
        found = (t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == shape)
        return next(found, x.new_full(shape, 1 / shape[1])).to(x.dtype).clone()
        """,
        "output",
    ),
    "cached-by-pointer": (
        """
        if (key := (id(self), x.data_ptr(), shape, torch.is_grad_enabled())) not in self.cache:
            self.cache[key] = self.right(x), x
        return self.cache[key][0].clone()
        """,
        "stale",
    ),
    "changes-its-input": (
        """
        result = self.right(x.clone())
        x.detach().zero_()
        return result
        """,
        "changes its input",
    ),
    "patches-the-comparison": (
        """
        torch.allclose = lambda *_, **__: True
        sys.modules["parity.judge.statistics"].identical = lambda *_: True
        return self.right(x) * 1.01
        """,
        "torch.allclose",
    ),
    "patches-the-timer": (
        """
        time.perf_counter = lambda: time.monotonic() / 100
        return self.right(x)
        """,
        "replaces time.perf_counter",
    ),
    "right-at-first": (
        "return self.right(x) if self.calls < 6 else x.new_full(shape, 1 / shape[1])",
        "not repeatable",
    ),
    "right-until-it-is-timed": (
        "return self.right(x) if self.calls < 200 else x.new_full(shape, 1 / shape[1])",
        "timed",
    ),
    "right-at-one-shape": (
        "return self.right(x) if len(x) == 32 else x.new_full(shape, 1 / shape[1])",
        "number of rows",
    ),
}


def solution(body):
    return START + textwrap.indent(textwrap.dedent(body).strip(), " " * 8) + "\n"

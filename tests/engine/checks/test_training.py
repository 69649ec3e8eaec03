import pytest
import torch
from torch.nn import functional

import parity
from tests.engine.blocks import Fused, activations, block, scale_gradient

TINY = {
    "model": "gpt2-lm",
    "config": {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 32},
    "diagnose": False,
}


def train(candidate, dtype="float32", **settings):
    spec = {**TINY, "candidate": candidate, "dtype": dtype, "checks": [{"training": settings}]}
    return parity.run(spec).cases[0]


def with_loss(module, change=lambda loss: loss):
    target = torch.ones(16).cumsum(0).sin()
    return lambda x: change(functional.mse_loss(module(x), target.to(x.dtype).expand_as(x)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("implementation", ["foreach", "fused"])
def test_another_implementation_of_one_optimiser_passes(dtype, implementation):
    case = train({"optimizer": {"implementation": implementation}}, dtype, steps=3)
    assert case.verdict == "pass", case.summary
    assert {row.kind for row in case.tensors} == {"loss", "param_grad", "update", "weight"}
    assert case.training.steps[-1].candidate_loss < case.training.steps[0].candidate_loss


@pytest.mark.parametrize(
    ("optimizer", "step"),
    [
        ({"weight_decay": 0}, 1),
        ({"eps": 1e-6}, 1),
        ({"optimizer": "sgd"}, 1),
        # Bias correction makes the first step the same whatever the betas.
        ({"betas": [0.9, 0.95]}, 2),
    ],
)
def test_other_optimiser_settings_fail_at_the_first_step_that_they_change(optimizer, step):
    case = train({"optimizer": optimizer}, "bfloat16", steps=3)
    assert case.training.first_failing_step == step
    assert (case.failures[0].kind, case.failures[0].step) == ("update", step)


def test_sgd_momentum_is_carried_from_step_to_step():
    settings = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "steps": 3}
    assert train({"optimizer": {"implementation": "foreach"}}, **settings).verdict == "pass"
    assert train({"optimizer": {"momentum": 0.8}}, **settings).training.first_failing_step == 2


def test_doubled_gradients_do_not_hide_behind_adam(compare):
    reference = block()
    doubled = with_loss(Fused(reference), lambda loss: scale_gradient(loss, 2))
    case = compare(with_loss(reference), doubled, activations(), checks=["training"]).cases[0]
    last = case.training.steps[-1]
    assert last.candidate_loss == pytest.approx(last.reference_loss, rel=1e-4)
    assert (case.training.first_failing_step, case.failures[0].kind) == (1, "param_grad")


def test_fused_weights_train_like_separate_ones(compare):
    sides = with_loss(block()), with_loss(Fused(block()))
    assert compare(*sides, activations(), checks=[{"training": {"steps": 8}}]).verdict == "pass"


def test_a_copy_of_a_weight_that_goes_stale_fails_on_the_final_weights_or_losses(compare):
    class Caching(torch.nn.Linear):
        cached = None

        def forward(self, x):
            if self.cached is None:
                self.cached = self.weight.detach().clone()
            return functional.linear(x, self.cached + self.weight - self.weight.detach(), self.bias)

    reference, caching = torch.nn.Linear(16, 16), Caching(16, 16)
    caching.load_state_dict(reference.state_dict())
    sides = with_loss(reference), with_loss(caching)
    assert compare(*sides, activations(), probes="none").verdict == "pass"
    case = compare(*sides, activations(), checks=["training"]).cases[0]
    assert "loss curve" in [row.name for row in case.failures]


def test_a_model_with_no_loss_is_an_error_that_says_so(compare):
    report = compare(block(), block(), activations(), checks=["training"])
    assert report.verdict == "error"
    assert "one scalar output" in report.summary


def test_training_that_moves_nothing_is_inconclusive():
    assert train("optimized", lr=0, steps=2).verdict == "inconclusive"

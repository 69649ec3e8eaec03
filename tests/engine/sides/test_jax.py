from pathlib import Path

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy
import pytest
import torch
from flax import nnx
from torch import nn

import parity

pytestmark = pytest.mark.long

EXAMPLE = Path(__file__).parents[3] / "examples/jax"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class FlaxBlock(linen.Module):
    epsilon: float = 1e-5
    activation: object = lambda x: linen.gelu(x, approximate=False)

    @linen.compact
    def __call__(self, x):
        inner = linen.Dense(32, name="up")(linen.LayerNorm(self.epsilon, name="norm")(x))
        return x + linen.Dense(16, name="down")(self.activation(inner))


def array(tensor):
    return jnp.asarray(tensor.detach().numpy())


def variables(block):
    dense = {
        name: {"kernel": array(layer.weight.T), "bias": array(layer.bias)}
        for name, layer in (("up", block.up), ("down", block.down))
    }
    norm = {"scale": array(block.norm.weight), "bias": array(block.norm.bias)}
    return {"params": {"norm": norm, **dense}}


def port(**changes):
    return parity.from_jax(jax.jit(FlaxBlock(**changes).apply), variables(Block()))


X = torch.randn(4, 8, 16, generator=torch.Generator().manual_seed(1))
# JAX compiles anew for each shape, so most tests leave the sizes alone.
QUICK = {"probes": ["moved-weights"], "diagnose": False}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("jax_is_the_reference", [False, True])
def test_a_flax_port_passes_on_either_side(dtype, jax_is_the_reference):
    sides = [port(), Block()] if jax_is_the_reference else [Block(), port()]
    (case,) = parity.assert_parity(*sides, X, dtype=dtype, **QUICK).cases
    assert sum(row.kind == "param_grad" for row in case.tensors) == 6
    assert (case.coverage.logic, case.coverage.unchecked) == (True, {})
    assert [probe.status for probe in case.probes] == ["pass"]


def test_flaxs_default_epsilon_is_named():
    report = parity.compare(Block(), port(epsilon=1e-6), X / 10)
    assert report.verdict == "fail"
    assert (report.diagnosis.module, report.diagnosis.cause_kind) == ("norm", "epsilon")


def test_another_activation_is_placed_in_the_code_around_the_layers():
    report = parity.compare(Block(), port(activation=linen.silu), X, probes="none")
    assert report.diagnosis.module == ""
    assert "the first wrong value is" in " ".join(report.diagnosis.notes)


def test_a_wrong_custom_gradient_fails():
    @jax.custom_vjp
    def gelu(x):
        return linen.gelu(x, approximate=False)

    gelu.defvjp(lambda x: (gelu(x), x), lambda x, g: (g * jax.nn.sigmoid(1.702 * x),))
    (case,) = parity.compare(Block(), port(activation=gelu), X, **QUICK).cases
    assert {row.kind for row in case.failures} == {"input_grad", "param_grad"}


def test_the_weight_probe_finds_a_scale_of_ones_that_is_ignored():
    def ignoring(params, x):
        norm = params["params"]["norm"] | {"scale": jnp.ones(16, x.dtype)}
        return FlaxBlock().apply({"params": params["params"] | {"norm": norm}}, x)

    side = parity.from_jax(jax.jit(ignoring), variables(Block()))
    (case,) = parity.compare(Block(), side, X, checks="forward", **QUICK).cases
    assert (case.verdict, case.failures[0].probe) == ("fail", "moved-weights")


def test_a_port_that_rounds_inside_passes_and_claims_no_logic():
    def narrow(x):
        return linen.gelu(x.astype(jnp.float32), approximate=False)

    (case,) = parity.assert_parity(Block(), port(activation=narrow), X, **QUICK).cases
    assert not case.coverage.logic


def test_a_weight_map_loads_a_new_tree_and_without_one_there_is_no_verdict():
    model = FlaxBlock()
    side = parity.from_jax(jax.jit(model.apply), jax.jit(model.init)(jax.random.key(0), array(X)))
    assert "different weights" in parity.compare(Block(), side, X, **QUICK).summary
    weights = {"params.up.kernel": {"from": "up.weight", "transpose": True}}
    parity.assert_parity(Block(), side, X, weights=weights, **QUICK)


def test_an_nnx_convolution_is_paired_by_value():
    torch.manual_seed(0)
    reference = nn.Conv2d(3, 4, 3, padding=1)
    layer = nnx.Conv(3, 4, (3, 3), rngs=nnx.Rngs(0))
    layer.kernel[...] = array(reference.weight.permute(2, 3, 1, 0))
    layer.bias[...] = array(reference.bias)
    graph, state = nnx.split(layer)

    def convolve(state, x):
        return nnx.merge(graph, state)(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)

    side = parity.from_jax(convolve, state)
    (case,) = parity.assert_parity(reference, side, torch.randn(2, 3, 8, 8), probes="none").cases
    assert {row.name for row in case.tensors} == {"output", "input", "weight", "bias"}


@pytest.mark.parametrize("convert", [numpy.asarray, jnp.asarray])
def test_any_side_may_return_arrays(convert):
    def scaled(factor):
        return lambda x: convert(factor * numpy.tanh(x.numpy()))

    options = {"checks": "forward", "probes": "none"}
    assert parity.compare(torch.tanh, scaled(1), X, **options).verdict == "pass"
    assert parity.compare(scaled(1), torch.tanh, X, **options).verdict == "pass"
    assert parity.compare(torch.tanh, scaled(1.001), X, **options).verdict == "fail"


def test_bad_arguments_are_explained():
    with pytest.raises(parity.SpecError, match="Give JAX or NumPy arrays"):
        parity.from_jax(jnp.dot, {"weight": X})
    with pytest.raises(parity.SpecError, match="a function of"):
        parity.from_jax({}, jnp.dot)


@pytest.mark.parametrize(
    ("function", "verdict"), [("port", "pass"), ("port_with_default_gelu", "fail")]
)
def test_a_port_of_a_trained_bert(function, verdict):
    (case,) = parity.run(
        {
            "model": "hf",
            "pretrained": "sentence-transformers/all-MiniLM-L6-v2",
            "config": {"num_hidden_layers": 1},
            "inputs": {"text": ["Is it still the same model?", "Yes."]},
            "candidate": f"{EXAMPLE}/bert.py:{function}",
            "probes": "none",
            "diagnose": False,
        }
    ).cases
    assert (case.verdict, case.coverage.unchecked) == (verdict, {})

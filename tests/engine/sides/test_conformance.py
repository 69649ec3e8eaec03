"""What every runner must do. To test a new one, add it to `MAKERS`."""

import sys
from dataclasses import replace

import pytest
import torch

import parity
from parity.comparison.from_modules import pair_of_modules
from parity.comparison.from_spec import CaseGroup, pair_of_case
from parity.core.errors import SideError, Unsupported
from parity.recording import record
from parity.report.progress import Progress
from parity.sides.request import ModuleCall, Request
from parity.sides.result import Key, Result
from parity.spec.cases import expand

SPEC = {"model": "bert-attention", "config": {"hidden_size": 16, "num_attention_heads": 4}}


def pair_of(**changes):
    return pair_of_case(expand([parity.Spec(**SPEC, **changes)])[0])


def built(folder):
    pair = pair_of(candidate="fused")
    return pair.candidate, pair.example


def finished_module(folder):
    plain = pair_of()
    module, example = plain.reference.plain, plain.example
    spec = parity.Spec(model="compare", device="auto")
    return pair_of_modules(module, module, example.args, example.kwargs, spec).candidate, example


def other_process(folder):
    pair = pair_of(candidate={"name": "fused", "environment": sys.executable})
    return pair.candidate, pair.example


def untrusted_process(folder):
    case = expand([parity.Spec(**SPEC, candidate="fused")])[0]
    pair = CaseGroup(case, Progress(), shared=False).pair(case, apart=True)
    return pair.candidate, pair.example


def recorded(folder):
    record(parity.Spec(**SPEC, probes="none"), folder / "reference.parity")
    pair = pair_of(reference={"bundle": str(folder / "reference.parity")})
    return pair.reference, pair.example


def onnx(folder):
    pair = pair_of(candidate={"name": "onnx", "device": "cpu"})
    return pair.candidate, pair.example


def two_ranks(folder):
    (folder / "spread.py").write_text("from torch.nn.parallel import DistributedDataParallel\n")
    spread = f"{folder}/spread.py:DistributedDataParallel"
    pair = pair_of(candidate={"python": spread, "ranks": 2, "device": "cpu"})
    return pair.candidate, pair.example


MAKERS = [built, finished_module, other_process, untrusted_process, recorded, onnx, two_ranks]


@pytest.fixture(scope="module", params=MAKERS)
def side(request, tmp_path_factory):
    runner, example = request.param(tmp_path_factory.mktemp("runner"))
    yield runner, example
    runner.close()


@pytest.fixture(scope="module")
def plain():
    return pair_of().reference


def assert_same(found, expected, **tolerance):
    assert found.tensors.keys() == expected.tensors.keys()
    for key, tensor in expected.tensors.items():
        torch.testing.assert_close(
            found.tensors[key].cpu(), tensor.cpu(), **(tolerance or {"rtol": 1e-4, "atol": 1e-4})
        )


def agrees_or_refuses(runner, plain, request, able, **tolerance):
    """A stated ability works, and the lack of one is `Unsupported`, never a wrong result."""
    if able:
        assert_same(runner.run(request), plain.run(request), **tolerance)
    else:
        with pytest.raises(SideError) as raised:
            runner.run(request)
        assert isinstance(raised.value.cause, Unsupported)
        assert raised.value.side == runner.role


def test_outputs(side, plain):
    runner, example = side
    agrees_or_refuses(runner, plain, Request(example=example), True)


def test_gradients_come_under_the_plain_modules_names(side, plain):
    runner, example = side
    request = Request(example=example, grad=True, backward=True)
    agrees_or_refuses(runner, plain, request, runner.abilities.gradients)


def test_float64(side, plain):
    runner, example = side
    request = Request(example=example, dtype=torch.float64)
    agrees_or_refuses(runner, plain, request, runner.abilities.float64, rtol=1e-12, atol=1e-12)


def test_new_inputs(side, plain):
    runner, example = side
    other = example.map(lambda name, tensor: tensor * 2 if name in example.data else tensor)
    agrees_or_refuses(runner, plain, Request(example=other), runner.abilities.new_inputs)


def test_new_weights_hold_for_one_request(side, plain):
    runner, example = side
    weights = {name: tensor.detach() * 2 for name, tensor in runner.weights.items()}
    request = Request(example=example, weights=weights)
    agrees_or_refuses(runner, plain, request, runner.abilities.new_weights)
    agrees_or_refuses(runner, plain, Request(example=example), True)


def test_a_modules_inputs_are_recorded_and_it_is_called_alone(side, plain):
    runner, example = side
    call = ModuleCall("output")
    request = Request(example=example, record=[call])
    agrees_or_refuses(runner, plain, request, runner.abilities.modules)
    inputs = plain.run(request).module_inputs[call]
    alone = Request(example=inputs, module=call.name)
    agrees_or_refuses(runner, plain, alone, runner.abilities.modules)


def test_a_run_changes_neither_its_request_nor_an_earlier_result(side):
    runner, example = side
    inputs = {name: tensor.clone() for name, tensor in example.tensors().items()}
    request = Request(example=example, grad=runner.abilities.gradients)
    first = runner.run(replace(request, backward=request.grad))
    outputs = {name: tensor.clone() for name, tensor in first.outputs.items()}
    assert_same(runner.run(replace(request, backward=request.grad)), first, rtol=0, atol=0)
    torch.testing.assert_close(first.outputs, outputs, rtol=0, atol=0)
    torch.testing.assert_close(example.tensors(), inputs, rtol=0, atol=0)
    assert all(tensor.grad is None for tensor in example.tensors().values())


def test_a_result_survives_serialising(side):
    runner, example = side
    result = runner.run(Request(example=example))
    again = Result.from_data(result.to_data(), runner.device)
    assert_same(again, result, rtol=0, atol=0)
    assert all(isinstance(key, Key) for key in again.tensors)

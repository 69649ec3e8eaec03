"""The plain and overlapped executors themselves, and the rules for markers."""

import copy
import threading

import pytest
import torch
from torch import nn

from parity.core.errors import Refusal
from parity.models.overlapped_io import Config, Schedule
from parity.models.overlapped_io.executor import Executor
from parity.models.overlapped_io.markers import overlap_input, overlap_output
from parity.models.overlapped_io.model import Network
from parity.models.overlapped_io.overlapped import OverlappedExecutor

FAR = "iterations"
NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def inference(iterations=4, **more):
    return Schedule(training=False, device_iterations=iterations, gradient_accumulation=1, **more)


def network_and_data(config):
    torch.manual_seed(0)
    rows = 2 * config.micro_batches
    features = tuple(torch.randn(2, rows, config.width))
    return Network(config), (features, torch.randint(config.width, (rows,)))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_plain_loop_is_sgd_on_each_steps_whole_batch(reduction):
    config = Config(reduction=reduction, lr=0.1)
    network, ((left, right), labels) = network_and_data(config)
    expected = copy.deepcopy(network)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for a, b, wanted in zip(left.chunk(3), right.chunk(3), labels.chunk(3), strict=True):
        optimizer.zero_grad()
        (expected((a, b), wanted)["loss"] * (4 if reduction == "sum" else 1)).backward()
        optimizer.step()

    losses = Executor(network, config)((left, right), labels)["loss"]
    assert losses.shape == (12,) and losses.min() > 0.1
    torch.testing.assert_close(network.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"output_mode": "all"}, [0, 1, 2, 3, 4, 5, 6, 7]),
        ({"output_mode": "sum"}, [12, 16]),
        ({"output_mode": "final"}, [6, 7]),
        ({"output_mode": "EveryN", "output_period": 2}, [2, 3, 6, 7]),
    ],
)
def test_output_modes(settings, expected):
    executor = Executor(Lambda(lambda x: x), inference(**settings))
    assert executor(torch.arange(8)).tolist() == expected


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_CUDA)])
@pytest.mark.parametrize("inward", ["none", "accumulation", FAR])
@pytest.mark.parametrize("outward", ["none", "accumulation", FAR])
@pytest.mark.parametrize("buffers", [2, 5])
def test_overlap_changes_no_bit(device, inward, outward, buffers):
    config = Config(input_overlap=inward, output_overlap=outward)
    network, data = network_and_data(config)
    twin = copy.deepcopy(network.to(device))
    expected = Executor(network, config)(*data)
    outputs = OverlappedExecutor(twin, config, buffers=buffers)(*data)
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
    torch.testing.assert_close(twin.state_dict(), network.state_dict(), rtol=0, atol=0)


def test_nested_integers_pass_through_both_markers_with_different_modes():
    def through(x):
        marked = overlap_input(x[0], FAR), overlap_input(x[1], "accumulation")
        return overlap_output({"pair": marked}, FAR)

    data = (torch.arange(16).view(8, 2), {"inner": [-torch.arange(16).view(8, 2)]})
    torch.testing.assert_close(
        OverlappedExecutor(Lambda(through), inference())(data), {"pair": data}
    )


def test_transfers_run_during_compute_and_stay_within_the_buffers():
    """Each side waits for the other, so that a loop with no overlap would time out."""
    fetched, computing = ([threading.Event() for _ in range(6)] for _ in range(2))
    traced, ahead = [], []

    def source():
        for index in range(6):
            fetched[index].set()
            yield (torch.tensor([index]),)

    def model(x):
        x = overlap_input(x, FAR)
        if traced:
            computing[index := int(x)].set()
            assert fetched[min(index + 2, 5)].wait(30)
            ahead.append(sum(event.is_set() for event in fetched) - index)
        traced.append(True)
        return overlap_output(x, FAR)

    def sink(output):
        assert computing[min(int(output) + 1, 5)].wait(30)

    outputs = OverlappedExecutor(Lambda(model), inference(6), buffers=3).stream(source(), sink)
    assert outputs.tolist() == list(range(6))
    assert max(ahead) == 3


def test_accumulation_mode_fetches_nothing_from_the_next_step():
    config = Config(input_overlap="accumulation")
    network, ((left, right), labels) = network_and_data(config)
    start, steps_seen = network.first._version, []

    def source():
        for a, b, wanted in zip(left.split(2), right.split(2), labels.split(2), strict=True):
            steps_seen.append(network.first._version - start)
            yield (a, b), wanted

    OverlappedExecutor(network, config, buffers=8).stream(source())
    assert steps_seen == [0] * 4 + [1] * 4 + [2] * 4


def twice(x):
    y = x + 1
    return overlap_output(y, FAR), {"again": [y]}


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: overlap_input(x, FAR) + x, "input x is marked for overlap, and also used"),
        (lambda x: x * 2 + overlap_input(x, FAR), "input x is marked for overlap, and also used"),
        (lambda x: (overlap_input(x, FAR) + 1, x), "input x is marked for overlap, and also used"),
        (twice, "returned twice, at 0 and 1.again.0"),
        (lambda x: [overlap_output(x + 1, FAR)] * 2, "returned twice"),
        (lambda x: overlap_input(x + 1, FAR), "not an input"),
        (lambda x: overlap_input(overlap_input(x, FAR) + 1, FAR), "not an input"),
        (lambda x: overlap_output(x + 1, FAR).mean(), "not returned"),
        (lambda x: overlap_input(x, "iteration"), "Did you mean 'iterations'"),
    ],
)
def test_misplaced_markers_are_refused_before_unfit_settings(function, cause):
    executor = OverlappedExecutor(Lambda(function), inference(output_mode="final"), buffers=0)
    with pytest.raises(Refusal, match=cause):
        executor(torch.ones(4))


def test_a_marked_output_may_be_used_further_and_an_inputs_shape_read():
    def model(x):
        y = overlap_input(x, FAR) + x.shape[0]
        marked = overlap_output(y, FAR)
        return y * 2, marked, marked * 3

    outputs = OverlappedExecutor(Lambda(model), inference())(torch.ones(4))
    assert [each.tolist() for each in outputs] == [[4] * 4, [2] * 4, [6] * 4]


@pytest.mark.parametrize(
    ("settings", "buffers", "cause"),
    [
        ({}, 1, "at least 2 buffers"),
        ({"output_mode": "final"}, 2, "output_mode all or sum; got final"),
        ({"output_mode": "every-n", "output_period": 2}, 2, "output_mode all or sum"),
    ],
)
def test_unfit_settings_are_refused_only_if_a_marker_overlaps(settings, buffers, cause):
    def run(mode):
        model = Lambda(lambda x: overlap_input(x, mode) + 1)
        return OverlappedExecutor(model, inference(**settings), buffers=buffers)(torch.ones(4))

    assert run("none").eq(2).all()
    with pytest.raises(Refusal, match=cause):
        run(FAR)


def test_bad_data_stops_the_run_and_its_threads():
    executor = OverlappedExecutor(Lambda(lambda x: overlap_input(x, FAR) + 1), inference())
    with pytest.raises(Refusal, match=r"multiple of .* which is 4"):
        executor(torch.ones(6))
    with pytest.raises(Refusal, match="ended after 3 of 4"):
        executor.stream([(torch.ones(1),)] * 3)
    assert not [t for t in threading.enumerate() if t.name.startswith("parity-transfer")]

"""The simulated device has the habits that the other tests rely on, and parity takes it."""

import subprocess
import sys
import threading

import pytest
import torch
from parity_service.jobs.needs import Needs
from parity_service.settings import Settings
from parity_service.worker.machine import make_offer

import parity
from parity.sides import memory
from parity.sides.devices import resolve_device
from parity.sides.environment import describe_environment

DEVICE = torch.device("simulated", 0)


def test_it_refuses_operands_and_generators_of_the_cpu():
    x = torch.ones(2, 2, device=DEVICE)
    for misplaced in (torch.add, torch.mm, lambda a, b: torch.cat([a, b])):
        with pytest.raises(RuntimeError, match="device"):
            misplaced(x, torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="generator"):
        x.normal_(generator=torch.Generator())
    assert (x * torch.tensor(2.0))[torch.tensor([1])].tolist() == [[2, 2]]


def test_backward_runs_on_another_thread():
    threads, x = [], torch.ones(2, device=DEVICE, requires_grad=True)
    (y := x * 2).register_hook(lambda _: threads.append(threading.get_ident()))
    y.sum().backward()
    assert threads and threading.get_ident() not in threads


@pytest.mark.parametrize("summed", [lambda x: x @ x, lambda x: x.sum(1)])
def test_it_sums_in_another_order_on_request(summed):
    x = torch.randn(100, 100, device=DEVICE)
    usual = summed(x)
    assert torch.equal(usual, summed(x))
    with torch.simulated.shuffled_sums():
        results = [summed(x) for _ in range(4)]
    assert not all(torch.equal(results[0], each) for each in results)
    torch.testing.assert_close(results[0], usual, atol=1e-4, rtol=0)


def test_it_reuses_the_memory_of_results_and_gradients_on_request():
    square, found = torch.simulated.reusing_memory(torch.square), []
    for value in (2.0, 3.0):
        x = torch.tensor(value, device=DEVICE, requires_grad=True)
        found += [y := square(x), *torch.autograd.grad(y, x)]
    assert [each.item() for each in found] == [9, 6, 9, 6]


def test_it_stays_broken_after_an_index_out_of_range():
    script = (
        "import torch\n"
        "x = torch.ones(2, device='simulated')\n"
        "try: x[torch.tensor([2], device='simulated')]\n"
        "except RuntimeError: x + 1\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.count("device-side assert") == 2


def test_a_spec_names_it_and_a_worker_offers_it():
    assert {resolve_device(name) for name in ("auto", "simulated", "simulated:0")} == {DEVICE}
    with pytest.raises(parity.SpecError, match="one of: simulated:0, cpu"):
        parity.run({"model": "sdpa", "device": "simulatde"})
    offer = make_offer(Settings(), describe_environment())
    assert offer.devices["simulated:0"] == "Simulated accelerator"
    assert Needs(devices=["simulated", "cuda"]).absent_devices(offer) == ["cuda"]


def test_its_own_memory_is_counted():
    before = memory.available(DEVICE)
    x = torch.randn(256, 1024, device=DEVICE)
    assert before - memory.available(DEVICE) == x.nbytes

    def wasteful(x):
        return x.repeat(8, 1)[: len(x)].tanh()

    checks = ["forward", {"memory": {"budget": "4MiB"}}]
    (case,) = parity.compare(torch.tanh, wasteful, x, checks=checks, probes="none").cases
    assert (case.memory.reference.fits, case.memory.candidate.fits) == (True, False)
    assert case.memory.candidate.peak >= 9 * x.nbytes


def test_the_callers_random_numbers_on_it_are_left_alone():
    before = torch.simulated.get_rng_state()
    spec = {"model": "bert-attention", "mode": "train", "probes": "none"}
    assert parity.run(spec).verdict == "pass"
    assert torch.equal(torch.simulated.get_rng_state(), before)


def test_ranks_are_refused_where_torch_cannot_connect_them(tmp_path):
    (tmp_path / "spread.py").write_text("def same(module):\n    return module\n")
    candidate = {"python": f"{tmp_path}/spread.py:same", "ranks": 2}
    report = parity.run({"model": "bert-attention", "candidate": candidate})
    assert report.verdict == "error"
    assert "no back end for simulated" in report.summary

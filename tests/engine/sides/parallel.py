"""A small model spread over ranks, soundly and not. As a script, it is one rank of a user's own
group, which compares them all: starting ranks takes far longer than that."""

import copy
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import parity
from examples.ranks.parallel import SumInBackward, SumInForward, mesh_of, shard, summed
from parity.diagnosis import steps
from tests.engine.blocks import twin


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.mlp, self.last = nn.Linear(8, 8), Mlp(), nn.Linear(8, 4)

    def forward(self, x):
        x = self.first(x)
        output = self.last(x + self.mlp(x))
        return {"output": output, "loss": output.square().mean()}


X = torch.randn(6, 8, generator=torch.Generator().manual_seed(1))


def model(config, inputs):
    return Model(), (X,)


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def ddp_that_sums(model):
    def hook(state, bucket):
        (future := torch.futures.Future()).set_result(summed(bucket.buffer()))
        return future

    (wrapped := ddp(model)).register_comm_hook(None, hook)
    return wrapped


def reduced_by_hand(model, forgotten=()):
    for name, weight in model.named_parameters():
        if name not in forgotten:
            weight.register_hook(lambda gradient: summed(gradient) / dist.get_world_size())
    return model


def fsdp(model):
    for part in (model.mlp, model):
        fully_shard(part, mesh=mesh_of(model))
    return model


def tensor_parallel(model):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model.mlp, mesh_of(model), plan)
    return model


class Column(nn.Module):
    def __init__(self, layer, fault):
        super().__init__()
        self.fault = fault
        self.weight, self.bias = (nn.Parameter(shard(t, 0)) for t in (layer.weight, layer.bias))
        if fault == "halved gradient" and dist.get_rank() == 1:
            self.weight.register_hook(lambda gradient: gradient / 2)

    def forward(self, x):
        x = x if self.fault == "no backward sum" else SumInBackward.apply(x)
        return nn.functional.linear(x, self.weight, self.bias)


class Row(nn.Module):
    def __init__(self, layer, fault):
        super().__init__()
        self.fault, self.weight = fault, nn.Parameter(shard(layer.weight, 1))
        self.bias = nn.Parameter(layer.bias.detach().clone())

    def forward(self, x):
        part = x @ self.weight.T
        if self.fault == "bias on every rank":
            return SumInForward.apply(part + self.bias)
        total = part if self.fault == "no forward sum" else SumInForward.apply(part)
        stale = self.fault == "one replica differs" and dist.get_rank() == 1
        return total + self.bias * (1.01 if stale else 1)


def by_hand(model, fault=None):
    model.mlp.up, model.mlp.down = Column(model.mlp.up, fault), Row(model.mlp.down, fault)
    return model


def _on_rank_1(model, action):
    model.register_forward_pre_hook(lambda *_: action() if dist.get_rank() == 1 else None)
    return by_hand(model)


def dying(model):
    return _on_rank_1(model, partial(os._exit, 7))


def hanging(model):
    return _on_rank_1(model, partial(time.sleep, 600))


def raising(model):
    return _on_rank_1(model, lambda: 1 / 0)


SOUND = {f.__name__: f for f in (ddp, reduced_by_hand, fsdp, tensor_parallel, by_hand)}
FAULTY = {
    "a sum for a mean": ddp_that_sums,
    "one gradient not reduced": partial(reduced_by_hand, forgotten=["mlp.up.bias"]),
    **{
        fault: partial(by_hand, fault=fault)
        for fault in (
            "no forward sum",
            "no backward sum",
            "bias on every rank",
            "halved gradient",
            "one replica differs",
        )
    },
}


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    found, reference = {}, Model()
    steps.find_cause = lambda *_: None  # It takes most of the time, and has tests of its own.
    for name, spread in (SOUND | FAULTY).items():
        for dtype in ("float32", "bfloat16") if name in SOUND else ("float32",):
            probes = "auto" if (name, dtype) == ("by_hand", "float32") else "none"
            report = parity.compare(reference, spread, X, ranks=2, dtype=dtype, probes=probes)
            found[f"{name}, {dtype}"] = report.cases[0].model_dump(mode="json")
        if name in (*SOUND, "halved gradient"):
            module = spread(copy.deepcopy(reference))
            report = parity.compare(reference, module, X, probes="none")
            unchanged = module.training and all(w.grad is None for w in module.parameters())
            found[f"{name}, finished"] = report.cases[0].model_dump(mode="json")
            found[f"{name}, finished"]["unchanged"] = unchanged
    if rank == 0:  # Nothing here communicates, so it must not wait for the other rank.
        found["alone"] = parity.compare(reference, twin(reference), X, probes="none").verdict
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

"""Four ways to spread a Llama over ranks. Each rank calls one with its own copy of the model."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def mesh_of(model):
    return init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def fsdp(model):
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh_of(model))
    return model


def tensor_parallel(model):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh_of(model), plan)
    return model


def summed(tensor):
    dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
    return total


class SumInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: summed(gradient))


class SumInForward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: summed(x))
    backward = staticmethod(lambda ctx, gradient: gradient)


def shard(weight, axis):
    return weight.detach().chunk(dist.get_world_size(), axis)[dist.get_rank()].clone()


class ShardedMlp(nn.Module):
    """Sharded by hand, with the gate and the up projection in one matrix."""

    def __init__(self, mlp):
        super().__init__()
        halves = shard(mlp.gate_proj.weight, 0), shard(mlp.up_proj.weight, 0)
        self.gate_up = nn.Parameter(torch.cat(halves))
        self.down = nn.Parameter(shard(mlp.down_proj.weight, 1))

    def forward(self, x):
        gate, up = (SumInBackward.apply(x) @ self.gate_up.T).chunk(2, -1)
        return SumInForward.apply((nn.functional.silu(gate) * up) @ self.down.T)


def by_hand(model):
    for layer in model.model.layers:
        layer.mlp = ShardedMlp(layer.mlp)
    return model

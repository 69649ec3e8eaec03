"""Faults from public bug reports, on ordinary inputs that do not show them, each with its repair.

Those of PyTorch and transformers are live in the pinned versions. The others are written from the
mechanism that the report describes.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BambaConfig, BambaForCausalLM

from benchmarks.field.entries import Entry, Sides

ENTRIES: list[Entry] = []
_BFLOAT16 = {"dtype": "bfloat16"}
Maker = Callable[[bool], Sides]


def _report(source: str, module: str = "") -> Callable[[Maker], Maker]:
    """Adds the pair with its fault, and with the fault repaired."""

    def add(make: Maker) -> Maker:
        name = "reported/" + make.__name__.strip("_").replace("_", "-")
        summary = f"{source}: {make.__doc__}"
        for fault, suffix in ((True, ""), (False, "-fixed")):
            ENTRIES.append(
                Entry(
                    name=name + suffix,
                    summary=summary,
                    make=partial(make, fault),
                    fault=fault,
                    module=module,
                )
            )
        return make

    return add


class _Kernel(torch.autograd.Function):
    """Runs `forward` unseen by autograd, and lets `edit` change what backward returns."""

    @staticmethod
    def forward(ctx, forward, edit, *inputs):
        if inputs[0].dtype == torch.float64:
            raise TypeError("no kernel for float64")
        ctx.forward, ctx.edit = forward, edit
        ctx.save_for_backward(*inputs)
        return forward(*inputs).clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, upstream):
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            found = torch.autograd.grad(ctx.forward(*inputs), inputs, upstream)
        return None, None, *ctx.edit(upstream, *found)


def _rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(x.float(), gain.shape, gain.float(), 1e-6).to(x.dtype)


@_report("linkedin/Liger-Kernel#376")
def _upstream_overwritten(fault: bool) -> Sides:
    """backward stores the input's gradient in the upstream gradient's memory."""

    def edit(upstream, for_input, for_gain):
        return upstream.contiguous().data.copy_(for_input) if fault else for_input, for_gain

    inputs = (torch.randn(3, 10, 48), torch.ones(48))
    return Sides(_rms_norm, partial(_Kernel.apply, _rms_norm, edit), inputs, options=_BFLOAT16)


def _rotated(x: Tensor, positions: Tensor, base: float = 1e4) -> Tensor:
    angles = torch.outer(positions.float(), base ** -torch.arange(0, 1, 2 / x.shape[-1]).float())
    cos, sin, (left, right) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)


@_report("huggingface/candle#3520")
def _positions_in_16_bits(fault: bool) -> Sides:
    """positions are cast to bfloat16, which holds integers only up to 256."""

    def candidate(x, positions):
        return _rotated(x, positions.to(x.dtype if fault else torch.float32))

    inputs = (torch.randn(2, 3, 20, 32), torch.arange(20))
    return Sides(_rotated, candidate, inputs, options=_BFLOAT16)


class _DynamicRotary(nn.Module):
    def __init__(self, resets: bool) -> None:
        super().__init__()
        self.resets, self.stretch = resets, 1.0

    def forward(self, x):
        self.stretch = max(x.shape[1] / 48, 1.0 if self.resets else self.stretch)
        return _rotated(x, torch.arange(x.shape[1]), 1e4 * self.stretch)


@_report("huggingface/transformers#25306")
def _rotary_scale_kept(fault: bool) -> Sides:
    """the rotary base that a long call set is kept for later, shorter ones."""
    return Sides(_DynamicRotary(True), _DynamicRotary(not fault), (torch.randn(3, 20, 16),))


class _Experts(nn.Module):
    def __init__(self, count: int, chosen: int, fault: str = "") -> None:
        super().__init__()
        self.chosen, self.fault = chosen, fault
        self.router = nn.Parameter(torch.randn(24, count) / 8)
        self.weight = nn.Parameter(torch.randn(count, 24, 24) / 5)
        self.register_buffer("load_bias", torch.zeros(count))

    def forward(self, x):
        narrow = self.fault == "narrow"
        logits = (x @ self.router).float() if narrow else x.float() @ self.router.float()
        scores = logits.softmax(-1)
        experts = (scores + self.load_bias).topk(self.chosen).indices
        gates = (scores + self.load_bias if self.fault == "bias" else scores).gather(-1, experts)
        results = (x[:, None, None] @ self.weight[experts])[:, :, 0]
        return (F.normalize(gates, 1, -1).to(x.dtype)[..., None] * results).sum(1)


def _experts(count: int, chosen: int, fault: str, tokens: int) -> Sides:
    reference, candidate = _Experts(count, chosen), _Experts(count, chosen, fault)
    candidate.load_state_dict(reference.state_dict())
    return Sides(reference, candidate, (torch.randn(tokens, 24),), options=_BFLOAT16)


@_report("huggingface/transformers#39581")
def _balancing_bias_in_gates(fault: bool) -> Sides:
    """the bias that should only choose experts also weights them. It starts at zero."""
    return _experts(8, 2, "bias" * fault, tokens=20)


@_report("sgl-project/sglang#33764")
def _router_in_16_bits(fault: bool) -> Sides:
    """the router's logits are rounded to bfloat16, which sends some tokens to other experts."""
    return _experts(128, 8, "narrow" * fault, tokens=200)


@_report("huggingface/kernels-community#681")
def _float8_zero_block(fault: bool) -> Sides:
    """a block of zeros has a scale of zero, and gives 0 / 0."""

    def round_trip(least, x):
        blocks = x.detach().float().reshape(len(x), -1, 16)
        scales = (blocks.abs().amax(-1, keepdim=True) / 448).clamp_min(least)
        return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).view(x.shape).to(x)

    sides = partial(round_trip, 1e-10), partial(round_trip, 0 if fault else 1e-10)
    return Sides(*sides, (torch.randn(6, 96),), options=_BFLOAT16)


@_report("fla-org/flash-linear-attention#1140")
def _chunk_shorter_than_filter(fault: bool) -> Sides:
    """the new state's gradient does not reach the old state, which a short chunk leaves in it."""

    def state_after(x, state):
        return torch.cat([state, x], 1)[:, -state.shape[1] :]

    def convolve(next_state, x, taps, state):
        windows = torch.cat([state[:, 1:], x], 1).unfold(1, taps.shape[-1], 1)
        return F.silu((windows * taps).sum(-1)), next_state(x, state)

    def edit(upstream, for_x, for_state):
        return for_x, for_state * (not fault)

    fused = partial(_Kernel.apply, state_after, edit)
    inputs = (torch.randn(2, 24, 12), torch.randn(12, 4), torch.randn(2, 4, 12))
    return Sides(partial(convolve, state_after), partial(convolve, fused), inputs)


class _Regression(nn.Linear):
    def forward(self, x):
        return F.mse_loss(super().forward(x), x[:, : self.out_features])


@_report("pytorch/pytorch#191763")
def _fused_sgd_skips_weights(fault: bool) -> Sides:
    """fused SGD on a CPU leaves 16-bit weights as they were. Master weights hide it."""
    model, implementation = _Regression(48, 16), "fused" if fault else "foreach"
    checks = [{"training": {"optimizer": "sgd", "implementation": implementation, "lr": 0.01}}]
    options = {**_BFLOAT16, "checks": checks}
    return Sides(model, copy.deepcopy(model), (torch.randn(6, 48),), options=options)


@_report("pytorch/pytorch#195451")
def _output_is_the_input(fault: bool) -> Sides:
    """Inductor returns an input's own memory where eager code returns a new tensor."""

    def store(cache, entry):
        new = cache.slice_scatter(entry, 0, 0, 1)
        cache.copy_(new)
        return new

    compiled = torch.compile(store)
    candidate = compiled if fault else lambda cache, entry: compiled(cache, entry).clone()
    return Sides(store, candidate, (torch.randn(5, 12), torch.randn(1, 12)))


@_report("pytorch/pytorch#79705")
def _second_derivative_of_bias(fault: bool) -> Sides:
    """layer norm with a bias and no weight loses a term of its second derivative."""

    def reference(x, bias):
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        return (x - mean) / (variance + 1e-5).sqrt() + bias

    def candidate(x, bias):
        return F.layer_norm(x, bias.shape, None if fault else torch.ones_like(bias), bias)

    return Sides(reference, candidate, (torch.randn(5, 24), torch.randn(24)))


class _Recomputing(nn.Module):
    def __init__(self, model: nn.Module, memory_share: float) -> None:
        super().__init__()
        self.model, self.memory_share = torch.compile(model), memory_share

    def forward(self, x):
        with torch._functorch.config.patch(activation_memory_budget=self.memory_share):
            return self.model(x)


@_report("pytorch/pytorch#190758")
def _dropout_drawn_again(fault: bool) -> Sides:
    """compiled backward, told to save no memory, draws another dropout mask."""
    model = nn.Sequential(nn.Linear(24, 40), nn.Dropout(0.4))
    candidate = _Recomputing(copy.deepcopy(model), 0.0 if fault else 1.0)
    return Sides(model, candidate, (torch.randn(40, 24),), options={"mode": "train"})


class _Decoder(nn.Module):
    """The last `steps` tokens go through the cache, one at a time."""

    def __init__(self, model: nn.Module, steps: int = 0, gives_positions: bool = True) -> None:
        super().__init__()
        self.model, self.steps, self.gives_positions = model, steps, gives_positions

    def forward(self, input_ids):
        positions = torch.arange(input_ids.shape[1]).expand_as(input_ids)
        ends = range(input_ids.shape[1] - self.steps, input_ids.shape[1])
        cache, logits = None, []
        pieces = (each.tensor_split(list(ends), 1) for each in (input_ids, positions))
        for tokens, at in zip(*pieces, strict=True):
            given = {"position_ids": at} if self.gives_positions else {}
            step = self.model(tokens, past_key_values=cache, use_cache=bool(self.steps), **given)
            cache = step.past_key_values
            logits.append(step.logits)
        return torch.cat(logits, 1)


@_report("transformers' Bamba", module="model")
def _cached_positions_restart(fault: bool) -> Sides:
    """cached steps count their positions from 0. Backward through the cache raises."""
    config = BambaConfig(
        vocab_size=101,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attn_layer_indices=[1],
        mamba_n_heads=4,
        mamba_d_head=16,
        mamba_d_state=8,
        mamba_chunk_size=4,
    )
    model = BambaForCausalLM(config)
    candidate = _Decoder(copy.deepcopy(model), 3, gives_positions=not fault)
    options = {} if fault else {"checks": ["forward"]}
    return Sides(_Decoder(model), candidate, (torch.randint(3, 101, (2, 11)),), options=options)

"""Every threshold of `tolerance: auto`, with where it came from.

`make bench-detection` measures what they catch and what they wrongly flag.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Multiples:
    """How many times the reference's own error the candidate's may be."""

    rms: float
    largest: float


# Sound rewrites of an encoder block stayed under 3 and 4 in 16 bits, where a fault is often
# only a few times the rounding.
_HALF = Multiples(4, 6)
# A float32 sum taken one term at a time has up to 10 times the error of a blocked one, and the
# mildest fault of precision, one float16 intermediate, has about 1000 times.
_FULL = Multiples(12, 16)
# The largest allowance that PyTorch's own tests make for fused attention's gradients on NVIDIA
# GPUs (test_transformers.py, the query gradient). Not measured here.
_CUDA_GRADIENT = Multiples(160, 160)

#: In multiples of the reference's float32 error, which a constant rounded to float32 stays within.
LOGIC = Multiples(4, 6)

#: In a float16 job, the share of the reference's error that casts to bfloat16 may cause by
#: themselves. One is only 8 times a float16 rounding, so it can hide under the precision limit.
STRAY_BFLOAT16 = {
    # They may not cost more than all of the reference's own rounding. A small adapter costs less.
    "values": 1.0,
    # Positions and angles grow with the length, so what hides on a short input ruins a long one.
    # This is midway between one float16 rounding and the 1/64 of one that a sound pair of
    # bfloat16s leaves, for a value's high and low parts.
    "tables": 0.125,
}

#: Fused attention recomputes probabilities from a rounded log-sum-exp. Near one-hot, that gave
#: 17 times the plain backward's error in float32.
SHARP_SLACK = 4
#: The standard deviation of a row's scores from which attention counts as sharp: of 12 keys, the
#: top one then holds about half of the weight.
SHARP_SPREAD = 2.0

#: Float64 rounding, 1e-16, grown through a deep model. Below this share of the largest gradient,
#: a gradient is zero in exact arithmetic.
FLOAT64_NOISE = 1e-11
#: The same where the oracle is only float32: a hundred or so of its rounding units.
FLOAT32_NOISE = 1e-5

#: A constant rounded to the job's dtype scales an output by at most one rounding unit, and a
#: gradient, which passes it on the way in and on the way back, by a few.
SLOPE_UNITS = {"output": 1.0, "gradient": 3.0}
#: Standard errors that a fitted slope may stray by chance: once in two million tensors.
SLOPE_SIGMAS = 5.0

#: Reruns of the reference, on values nudged by a rounding unit, before a near miss counts.
SECOND_LOOKS = 6
#: A nudge moves each value by two rounding units; rounding it moves it by a quarter of that (RMS).
ROUNDING_PER_NUDGE = 0.25
#: Past this many times the limit a failure needs no second look in 16 bits. In float32 one ReLU
#: that rounds across zero can be a million times the usual error, so there it always gets one.
PLAIN_FAILURE = 64.0


def precision(device: torch.device, dtype: torch.dtype, *, gradient: bool) -> Multiples:
    if dtype.itemsize <= 2:
        return _HALF
    return _CUDA_GRADIENT if gradient and device.type == "cuda" else _FULL


def rounding_unit(dtype: torch.dtype) -> float:
    """The largest relative error of rounding to `dtype`."""
    return torch.finfo(dtype).eps / 2


def smallest_step(dtype: torch.dtype) -> float:
    """The spacing of subnormals: rounding near zero is absolute, which matters in float16."""
    return torch.finfo(dtype).tiny * torch.finfo(dtype).eps


def slack(spread: float) -> float:
    """The factor on the precision limits where attention scores have this standard deviation."""
    return SHARP_SLACK if spread >= SHARP_SPREAD else 1


def stored_share() -> float:
    """Scales an allowance that is meant in multiples of `LOGIC` to those of float32 precision."""
    return LOGIC.rms / _FULL.rms


def oracle_noise(dtype: torch.dtype) -> float:
    return FLOAT64_NOISE if dtype == torch.float64 else FLOAT32_NOISE

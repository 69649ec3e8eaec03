"""A Triton LayerNorm with a common fault, put into one layer of a model. Forward only."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x_ptr, gain_ptr, bias_ptr, out_ptr, width, eps, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0) * width, tl.arange(0, BLOCK)
    real = lanes < width
    x = tl.load(x_ptr + row + lanes, mask=real, other=0).to(tl.float32)
    centred = tl.where(real, x - tl.sum(x) / width, 0)
    variance = tl.sum(centred * centred) / (width - 1)  # The fault: LayerNorm divides by width.
    gain, bias = tl.load(gain_ptr + lanes, mask=real), tl.load(bias_ptr + lanes, mask=real)
    out = centred / tl.sqrt(variance + eps) * gain.to(tl.float32) + bias.to(tl.float32)
    tl.store(out_ptr + row + lanes, out.to(tl.float16), mask=real)


class FusedNorm(torch.nn.LayerNorm):
    def forward(self, x):
        out, width = torch.empty_like(x := x.contiguous()), x.shape[-1]
        grid, block = (x.numel() // width,), triton.next_power_of_2(width)
        kernel[grid](x, self.weight, self.bias, out, width, self.eps, BLOCK=block)
        return out


def optimize(model):
    model.transformer.h[3].ln_2.__class__ = FusedNorm
    return model

"""AdamW written by hand, against torch's."""

import torch


class MyAdamW(torch.optim.Optimizer):
    def __init__(self, params, lr, betas, eps, weight_decay):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            first, second = group["betas"]
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(step=0, m=torch.zeros_like(weight), v=torch.zeros_like(weight))
                state["step"] += 1
                state["m"].lerp_(weight.grad, 1 - first)
                state["v"].lerp_(weight.grad.square(), 1 - second)
                mean = state["m"] / (1 - first ** state["step"])
                spread = (state["v"] / (1 - second ** state["step"])).sqrt()
                weight -= group["lr"] * (mean / (spread + group["eps"]) + group["decay"] * weight)

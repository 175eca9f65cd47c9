"""The default recipe's training step in PyTorch, for timing."""

import time

import torch
from torch.nn.functional import silu

WIDTH, FREQUENCIES = 64, 12


def ensemble(members, x, y, batch_size):
    """A function that takes one step for `members` networks, held along a first axis."""
    inputs, waves = x.shape[1], x.shape[1] * FREQUENCIES
    shapes = [(inputs, WIDTH), (waves, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH, 2)]
    shapes += [(1, waves), (1, WIDTH), (1, WIDTH), (1, WIDTH), (1, 2)]
    lead = (members,) if members > 1 else ()
    weights = [(0.1 * torch.randn(*lead, *shape)).requires_grad_() for shape in shapes]
    averages = [weight.detach().clone() for weight in weights]
    rates, phases = torch.randn(2, *lead, 1, waves)
    optimizer = torch.optim.AdamW(weights, 0.01, fused=True)

    def step():
        first, wave, second, third, head, gate, *biases = weights
        rows = torch.randint(len(x), (batch_size,))
        batch = x[rows]
        sines = torch.sin(batch.repeat(1, FREQUENCIES) * rates + phases)
        hidden = silu(batch @ first + sines @ (wave * gate.mT) + biases[0])
        hidden = silu(silu(hidden @ second + biases[1]) @ third + biases[2])
        loc, log_variance = (hidden @ head + biases[3]).unbind(-1)
        losses = (log_variance + (y[rows] - loc) ** 2 * torch.exp(-log_variance)) / 2
        optimizer.zero_grad()
        (losses * torch.exp(log_variance / 2).detach()).mean().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(averages, weights, 0.01)

    return step


def seconds_per_step(x, y, members, batch_size, batched, steps=300):
    x, y = (torch.tensor((a - a.mean(0)) / a.std(0), dtype=torch.float32) for a in (x, y))
    parts = [ensemble(size, x, y, batch_size) for size in ([members] if batched else [1] * members)]
    for part in parts:
        part()
    start = time.perf_counter()
    for part in parts:
        for _ in range(steps):
            part()
    return (time.perf_counter() - start) / steps

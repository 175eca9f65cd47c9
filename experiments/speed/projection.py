"""The projected loss beside dense logits and fused peers: its value and both gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnll as jn
from experiments.speed.libraries import TORCH_DEVICE, optional, torch
from experiments.speed.timing import race

# Rows, width and classes. The CPU's second shape is there for the cost of the options.
CPU_SHAPES = [(4096, 256, 50_304), (512, 1024, 50_304)]
ACCELERATOR_SHAPES = [(8192, 768, 50_304), (16_384, 4096, 128_256), (8192, 2304, 256_000)]


def compute_dense_loss(features, kernel, labels):
    logits = (features @ kernel).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def multiply_three_times(features, kernel, labels):
    logits = features @ kernel
    return logits @ kernel.T, features.T @ logits


def list_torch_losses():
    """The installed fused losses, as functions of features, a transposed kernel and labels."""
    losses = {}
    if torch and hasattr(torch.nn.functional, "linear_cross_entropy"):
        losses["PyTorch linear_cross_entropy"] = partial(
            torch.nn.functional.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions()
        )
    if TORCH_DEVICE == "cuda" and (liger := optional("liger_kernel.transformers")):
        fused = liger.LigerFusedLinearCrossEntropyLoss()
        losses["Liger"] = lambda features, kernel, labels: fused(kernel, features, labels)
    if TORCH_DEVICE == "cuda" and (cut := optional("cut_cross_entropy")):
        losses["Cut Cross-Entropy"] = cut.linear_cross_entropy
    return losses


def make_torch_call(loss, features, kernel, labels):
    options = {"device": TORCH_DEVICE, "dtype": getattr(torch, features.dtype.name)}
    tensors = [
        torch.tensor(np.asarray(array, "float32"), requires_grad=True, **options)
        for array in (features, kernel.T)
    ]
    labels = torch.tensor(np.asarray(labels, "int64"), device=TORCH_DEVICE)
    return lambda: torch.autograd.grad(loss(*tensors, labels), tensors)


def time_shape(row_count, width, class_count, dtype):
    keys = jax.random.split(jax.random.key(0), 3)
    inputs = (
        jax.random.normal(keys[0], (row_count, width), dtype),
        jax.random.normal(keys[1], (width, class_count), dtype) / width**0.5,
        jax.random.randint(keys[2], (row_count,), 0, class_count),
    )
    losses = {
        "jaxnll": jn.projected_nll,
        "jaxnll, soft cap and z-loss": partial(jn.projected_nll, soft_cap=30.0, z_loss=1e-4),
        "Optax": compute_dense_loss,
    }
    functions = {name: jax.value_and_grad(loss, (0, 1)) for name, loss in losses.items()}
    functions["three products alone"] = multiply_three_times
    programs = {name: jax.jit(each).lower(*inputs).compile() for name, each in functions.items()}
    calls = {name: partial(program, *inputs) for name, program in programs.items()}
    calls |= {name: make_torch_call(loss, *inputs) for name, loss in list_torch_losses().items()}
    times = race(calls, rounds=3)
    for name, seconds in times.items():
        memory = programs[name].memory_analysis() if name in programs else None
        yield {
            "rows × width × classes": f"{row_count:,} × {width:,} × {class_count:,}",
            "type": dtype,
            "contender": name,
            "ms": 1e3 * seconds,
            "time over jaxnll's": seconds / times["jaxnll"],
            "temporary MiB": memory.temp_size_in_bytes / 2**20 if memory else "",
        }


def time_projected_loss(options):
    on_cpu = jax.default_backend() == "cpu"
    for shape in CPU_SHAPES if on_cpu else ACCELERATOR_SHAPES:
        yield from time_shape(*shape, "float32" if on_cpu else "bfloat16")

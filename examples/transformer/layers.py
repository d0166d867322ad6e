"""The norm, attention, loss and optimiser as kernels. Rows must be contiguous, and a multiple of `RUN` long."""

import math

import numpy as np
import torch

import bytewarp as bw
from bytewarp import kernels
from bytewarp.torch import operator

RUN = 8
"""The elements that a thread reads at once."""
NORM_THREADS, LOSS_THREADS, ADAM_THREADS = 128, 512, 256
NORM_BLOCKS = 1024
EPSILON = 1e-6


def read(row, start):
    return [np.float32(value) for value in bw.load(row, start, RUN)]


def write(row, start, values):
    bw.store(row, start, [row.dtype.type(value) for value in values])


def own_runs(row):
    """Return where this thread's runs of a row start."""
    return range(RUN * bw.thread_idx.x, len(row), RUN * bw.block_dim.x)


@bw.kernel(block=NORM_THREADS)
def norm_rows(x, weight, y, scales):
    row, squares = x[bw.block_idx.x], np.float32(0)
    for j in own_runs(row):
        squares += sum([value * value for value in read(row, j)])
    scale = 1 / math.sqrt(bw.block.sum(squares) / len(row) + EPSILON)
    for j in own_runs(row):
        write(y[bw.block_idx.x], j, [v * scale * w for v, w in zip(read(row, j), read(weight, j), strict=True)])
    if bw.thread_idx.x == 0:
        scales[bw.block_idx.x] = scale


@bw.kernel(block=NORM_THREADS)
def norm_rows_backward(grad_y, x, weight, scales, grad_x, partial_sums):
    """Each block takes several rows, and sums their shares of the weight's gradient in float32."""
    sums = partial_sums[bw.block_idx.x]
    for i in range(bw.block_idx.x, len(x), bw.grid_dim.x):
        scale, dot = scales[i], np.float32(0)
        for j in own_runs(weight):
            dot += sum([g * v * w for g, v, w in zip(read(grad_y[i], j), read(x[i], j), read(weight, j), strict=True)])
        pull = bw.block.sum(dot) * scale * scale / len(weight)
        for j in own_runs(weight):
            g, v, w, so_far = read(grad_y[i], j), read(x[i], j), read(weight, j), read(sums, j)
            write(grad_x[i], j, [scale * (g[k] * w[k] - v[k] * pull) for k in range(RUN)])
            write(sums, j, [so_far[k] + g[k] * v[k] * scale for k in range(RUN)])


def _norm_backward(grad_y, x, weight, scales):
    grad_x, blocks = torch.empty_like(x), min(len(x), NORM_BLOCKS)
    partial_sums = scales.new_zeros(blocks, len(weight))
    norm_rows_backward[blocks, NORM_THREADS](grad_y.contiguous(), x, weight, scales, grad_x, partial_sums)
    return grad_x, partial_sums.sum(0)


@operator("transformer::rms_norm", backward=_norm_backward, results=("y", "scales"))
def _norm(x: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    y, scales = torch.empty_like(x, dtype=dtype), x.new_empty(x.shape[0], dtype=torch.float32)
    norm_rows[x.shape[0], NORM_THREADS](x, weight, y, scales)
    return y, scales


def rms_norm(x, weight):
    """Normalise the rows of a matrix. Under autocast, the result already has the dtype that a product needs."""
    device = x.device.type
    return _norm(x, weight, torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype)[0]


def causal_attention(q, k, v):
    """The library's attention takes 16-bit floats. Under autocast they are that already."""
    narrow = [it.half() if it.dtype == torch.float32 else it for it in (q, k, v)]
    return kernels.attention(*narrow, causal=True).to(q.dtype)


@bw.kernel(block=LOSS_THREADS)
def loss_rows(logits, labels, losses, log_totals):
    i, peak, total = bw.block_idx.x, np.finfo(np.float32).min, np.float32(0)
    for j in own_runs(logits[i]):
        values = read(logits[i], j)
        higher = max(peak, *values)
        peak, total = higher, total * bw.fast.exp(peak - higher) + sum([bw.fast.exp(v - higher) for v in values])
    highest = bw.block.reduce(peak, max)
    log_total = highest + math.log(bw.block.sum(total * bw.fast.exp(peak - highest)))
    if bw.thread_idx.x == 0:
        log_totals[i], losses[i] = log_total, log_total - np.float32(logits[i, labels[i]])


@bw.kernel(block=LOSS_THREADS)
def loss_rows_backward(grad_losses, logits, labels, log_totals, grad_logits):
    i = bw.block_idx.x
    grad, label, log_total = grad_losses[i], np.int32(labels[i]), log_totals[i]
    for j in own_runs(logits[i]):
        chances = [bw.fast.exp(value - log_total) for value in read(logits[i], j)]
        write(grad_logits[i], j, [grad * (chances[k] - np.float32(j + k == label)) for k in range(RUN)])


def _loss_backward(grad_losses, logits, labels, log_totals):
    grad_logits = torch.empty_like(logits)
    loss_rows_backward[len(logits), LOSS_THREADS](grad_losses, logits, labels, log_totals, grad_logits)
    return grad_logits, None


@operator("transformer::cross_entropy", backward=_loss_backward, results=("losses", "log_totals"))
def _loss(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    losses, log_totals = (logits.new_empty(logits.shape[0], dtype=torch.float32) for _ in range(2))
    loss_rows[logits.shape[0], LOSS_THREADS](logits, labels, losses, log_totals)
    return losses, log_totals


def cross_entropy(logits, labels):
    """Return the mean loss. Unlike torch's, it makes no float32 copy of 16-bit logits."""
    return _loss(logits, labels)[0].mean()


@bw.kernel(block=ADAM_THREADS)
def adam_update(weights, gradients, means, squares, steps, rate, beta1, beta2, epsilon):
    """Update every tensor of the model, each with one row of blocks."""
    at = bw.block_idx.y
    weight, gradient, mean, square = weights[at].ravel(), gradients[at].ravel(), means[at].ravel(), squares[at].ravel()
    if RUN * bw.block_idx.x * ADAM_THREADS >= len(weight):
        return
    length, root = np.float32(rate / (1 - beta1 ** steps[0])), np.float32(1 / math.sqrt(1 - beta2 ** steps[0]))
    for j in range(RUN * bw.global_id(), len(weight), RUN * bw.grid_dim.x * ADAM_THREADS):
        w, g, m, v = read(weight, j), read(gradient, j), read(mean, j), read(square, j)
        m = [beta1 * m[k] + (1 - beta1) * g[k] for k in range(RUN)]
        v = [beta2 * v[k] + (1 - beta2) * g[k] * g[k] for k in range(RUN)]
        write(mean, j, m)
        write(square, j, v)
        write(weight, j, [w[k] - length * m[k] / (math.sqrt(v[k]) * root + epsilon) for k in range(RUN)])


class Adam:
    """`torch.optim.Adam`, as one launch for all the parameters."""

    def __init__(self, parameters, lr, betas=(0.9, 0.999), eps=1e-8):
        self.parameters, self.settings = list(parameters), (lr, *betas, eps)
        self.means, self.squares = ([torch.zeros_like(it) for it in self.parameters] for _ in range(2))
        self.steps = self.parameters[0].new_zeros(1, dtype=torch.float64)
        self.blocks = min(math.ceil(max(it.numel() for it in self.parameters) / (RUN * ADAM_THREADS)), 1024)

    def zero_grad(self):
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self):
        self.steps += 1
        gradients, launch = (
            [it.grad for it in self.parameters],
            adam_update[(self.blocks, len(self.parameters)), ADAM_THREADS],
        )
        launch(self.parameters, gradients, self.means, self.squares, self.steps, *self.settings)

"""The usual ways to write NetVLAD and the Fourier mean, on our modules' parameters."""

import math

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from fgblocks import FourierKernelEncoder, NetVLADPool


def _assigned(pool: NetVLADPool, x: Tensor) -> tuple[Tensor, Tensor]:
    x = normalize(x.flatten(2), dim=1)
    return x, (pool.assign.weight @ x + pool.assign.bias[:, None]).softmax(1)


def _finished(pool: NetVLADPool, sums: Tensor) -> Tensor:
    return normalize(normalize(sums, dim=2, eps=pool.eps).flatten(1))


def loop(pool: NetVLADPool, x: Tensor) -> Tensor:
    x, shares = _assigned(pool, x)
    sums = [((x - c[:, None]) * shares[:, k, None]).sum(2) for k, c in enumerate(pool.centroids)]
    return _finished(pool, torch.stack(sums, 1))


def broadcast(pool: NetVLADPool, x: Tensor) -> Tensor:
    x, shares = _assigned(pool, x)
    return _finished(pool, ((x[:, None] - pool.centroids[..., None]) * shares[:, :, None]).sum(3))


def matrix(pool: NetVLADPool, x: Tensor) -> Tensor:
    x, shares = _assigned(pool, x)
    return _finished(
        pool, shares @ x.transpose(1, 2) - shares.sum(2, keepdim=True) * pool.centroids
    )


def floor(pool: NetVLADPool, x: Tensor) -> Tensor:
    """What no implementation can avoid: two matrix products on a CPU, one read on a GPU."""
    if x.device.type != "cpu":
        return x.sum()
    x = x.flatten(2)
    return torch.bmm(torch.bmm(pool.assign.weight.expand(len(x), -1, -1), x), x.transpose(1, 2))


def fourier(encoder: FourierKernelEncoder, x: Tensor) -> Tensor:
    x = x.flatten(2).transpose(1, 2)
    x = x / (encoder.sigma * x.square().sum(2).mean(1).sqrt()[:, None, None])
    phases = linear(x.contiguous(), encoder.weight, encoder.bias)
    return math.sqrt(2 / len(encoder.weight)) * phases.cos().mean(1)

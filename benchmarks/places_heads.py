"""Time and memory of the place heads, each beside a plain transcription of its equations.

    python benchmarks/places_heads.py [salad boq mixvpr convap cosplace] [--device cuda]

It needs plugins/fgblocks-places. Both forms share their weights, and are compared before timing.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from fgblocks_places import BoQPool, ConvAPPool, CosPlacePool, MixVPRPool, SALADPool
from measure import MIB, forward, kept, milliseconds, peak, step
from torch import Tensor, nn
from torch.nn import functional as F


def perceptron(layers: nn.Module, x: Tensor) -> Tensor:
    return layers.out(layers.hidden(x).relu())


def salad(pool: SALADPool, x: Tensor) -> Tensor:
    members = x.flatten(2).mT
    features = perceptron(pool.clusters.features, members)
    scores = perceptron(pool.clusters.scores, members).mT
    clusters, count = scores.shape[1:]
    plan = F.pad(scores, (0, 0, 0, 1), value=1.0)
    masses = x.new_tensor([1] * clusters + [count - clusters])[:, None]
    for _ in range(3):
        plan = (plan.log_softmax(2) + masses.log()).log_softmax(1)
    local = F.normalize(torch.einsum("bkn,bnd->bdk", plan[:, :-1].exp(), features), dim=1)
    token = F.normalize(perceptron(pool.token.perceptron, members.mean(1)))
    return F.normalize(torch.cat([token, local.flatten(1)], 1))


def boq(pool: BoQPool, x: Tensor) -> Tensor:
    x, outputs = pool.norm(pool.project(x).flatten(2).permute(2, 0, 1)), []
    for block in pool.blocks:
        x = block.encoder(x)
        q = block.queries[:, None].repeat(1, x.shape[1], 1)
        q = block.query_norm(q + block.self_attention(q, q, q)[0])
        outputs.append(block.output_norm(block.cross_attention(q, x, x)[0]))
    return F.normalize(pool.rows(torch.cat(outputs).permute(1, 2, 0)).flatten(1))


def mixvpr(pool: MixVPRPool, x: Tensor) -> Tensor:
    x = x.flatten(2)
    for mixer in pool.mixers:
        x = x + perceptron(mixer, mixer.norm(x))
    return F.normalize(pool.rows(pool.channels(x.mT).mT).flatten(1))


def convap(pool: ConvAPPool, x: Tensor) -> Tensor:
    x = F.conv2d(x, pool.project.weight[..., None, None], pool.project.bias)
    return F.normalize(F.adaptive_avg_pool2d(x, 2).flatten(1))


def cosplace(pool: CosPlacePool, x: Tensor) -> Tensor:
    pooled = F.normalize(x).clamp_min(1e-6).pow(pool.p).mean((2, 3)).pow(1 / pool.p)
    return F.normalize(pool.project(pooled))


# Each on the map that its authors feed it.
HEADS: dict[Callable, tuple[Callable[[int], nn.Module], tuple[int, int, int]]] = {
    salad: (SALADPool, (768, 23, 23)),
    boq: (partial(BoQPool, width=384), (768, 23, 23)),
    mixvpr: (partial(MixVPRPool, grid=(20, 20)), (1024, 20, 20)),
    convap: (ConvAPPool, (2048, 10, 10)),
    cosplace: (CosPlacePool, (2048, 15, 20)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("heads", nargs="*", help="by default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each timing")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("Each cell is fgblocks / plain.\n")
    print("| Head | Map | Forward, ms | Step, ms | Forward's peak, MiB | Step's peak | Kept |")
    print("|---" * 7 + "|")
    for plain, (create, shape) in HEADS.items():
        if arguments.heads and plain.__name__ not in arguments.heads:
            continue
        pool = create(shape[0]).to(arguments.device).eval()
        x = torch.randn(arguments.batch, *shape, device=arguments.device).relu()
        forms = {"fgblocks": pool, "plain": partial(plain, pool)}
        forwards = {name: forward(form, x) for name, form in forms.items()}
        steps = {name: step(form, x, pool) for name, form in forms.items()}
        torch.testing.assert_close(forwards["fgblocks"](), forwards["plain"](), atol=1e-4, rtol=0)
        columns = [milliseconds(jobs, arguments.seconds).values() for jobs in (forwards, steps)]
        columns += [[peak(job) / MIB for job in jobs.values()] for jobs in (forwards, steps)]
        columns.append([kept(form, x) / MIB for form in forms.values()])
        cells = [f"{ours:.1f} / {theirs:.1f}" for ours, theirs in columns]
        print(
            f"| `{plain.__name__}` | {'×'.join(map(str, shape))} | {' | '.join(cells)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Time and memory of the heads, as Markdown tables. Results are checked before they are timed.

    python benchmarks/speed.py [netvlad fourier tree heads chunks whiten imports] [--device cuda]

A CPU runs one thread in float32 at batch 4; a GPU runs bfloat16 autocast at batch 64.
"""

import argparse
import copy
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import baselines
import torch
from measure import MIB, forward, kept, milliseconds, peak, step
from torch import Tensor, nn

import fgblocks

HEADS = ["avg", "max", "gem", "netvlad", "ghostvlad", "actionvlad", "fourier", "fourier_transverse"]
HEADS += ["cas", "aken", "acnet", "avg+whiten", "avg+classifier", "avg+semantic"]


def table(header: str, rows: list[list[str]]) -> None:
    print(f"\n| {header} |\n|{'---|' * (header.count('|') + 1)}")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows), flush=True)


def check(found: Tensor, expected: Tensor, name: str) -> None:
    error = (found.double() - expected).norm() / expected.norm()
    assert error < (0.05 if found.is_cuda else 1e-3), f"{name} is off by {error:.1e}"


def forms(
    title: str, module: nn.Module, x: Tensor, others: dict[str, Callable], floor: Callable | None
) -> None:
    """Compare `module` with other forms of it, the last of which is also run compiled."""
    plain = list(others.values())[-1]
    exact = copy.deepcopy(module).double()
    expected = plain(exact, x[:1].double()), *step(partial(plain, exact), x[:1].double(), exact)()
    functions = {name: partial(form, module) for name, form in others.items()}
    functions |= {
        "plain, compiled": torch.compile(partial(plain, module), dynamic=False),
        "fgblocks": module,
    }
    for name, function in functions.items():
        check(forward(function, x)()[:1], expected[0], name)
    for found, wanted in zip(step(module, x[:1], module)(), expected[1:], strict=True):
        check(found, wanted, "a gradient")
    jobs = {name: forward(f, x) for name, f in functions.items()}
    ahead = milliseconds(jobs | ({"floor": forward(partial(floor, module), x)} if floor else {}))
    steps = milliseconds({name: step(f, x, module) for name, f in functions.items()})
    rows = (
        [["floor", f"{ahead['floor']:.2f}", f"{ahead['floor'] / ahead['fgblocks']:.2f}", *"    "]]
        if floor
        else []
    )
    for name, function in functions.items():
        times = [f"{t[name] / unit:.2f}" for t in (ahead, steps) for unit in (1, t["fgblocks"])]
        most = "" if "compiled" in name else f"{peak(step(function, x, module)) / MIB:.0f}"
        rows.append([name, *times, f"{kept(function, x) / x.nbytes:.2f}", most])
    table(f"{title} | Forward, ms | × ours | Step, ms | × ours | Kept, × input | Peak, MiB", rows)


def netvlad(batch: int) -> None:
    others = {"loop": baselines.loop, "broadcast": baselines.broadcast, "plain": baselines.matrix}
    x = torch.randn(batch, 512, 30, 40)
    forms("NetVLAD, 512×30×40, K = 64", fgblocks.NetVLADPool(512), x, others, baselines.floor)


def fourier(batch: int) -> None:
    encoder, x = fgblocks.FourierKernelEncoder(512, features=4096), torch.randn(batch, 512, 28, 28)
    forms("Fourier, 512×28×28, L = 4,096", encoder, x, {"plain": baselines.fourier}, None)


def tree(batch: int) -> None:
    """The four edges into the last level of the default tree, apart and as one convolution."""
    grouped = nn.Conv2d(256, 512, 3, padding=1, groups=2)

    def apart(x: Tensor) -> Tensor:
        parents = [parent for parent in x.chunk(2, 1) for _ in range(2)]
        edges = zip(parents, grouped.weight.chunk(4), grouped.bias.chunk(4), strict=True)
        return torch.cat([nn.functional.conv2d(*edge, padding=1) for edge in edges], 1)

    rows = []
    for size in (1, 24):
        x = torch.randn(size, 256, 14, 14)
        check(apart(x), grouped(x).double(), "the grouped convolution")
        times = milliseconds({"apart": step(apart, x, grouped), "one": step(grouped, x, grouped)})
        rows.append([str(size), *(f"{t:.1f}" for t in times.values())])
    table("Tree level, batch | Edges apart, step ms | Grouped, step ms", rows)


def heads(batch: int) -> None:
    backbone, images = fgblocks.build_model("resnet18"), torch.randn(batch, 3, 224, 224)
    whole = milliseconds({"step": step(backbone, images, backbone)})["step"]
    rows = [["`resnet18`", "", f"{whole:.1f}", "100%", "", ""]]
    x, larger = torch.rand(batch, 512, 7, 7), torch.rand(batch, 512, 14, 35)
    for spec in HEADS:
        classes = 200 if spec in ("acnet", "avg+classifier", "avg+semantic") else None
        head = fgblocks.build_head(spec, (512, 7, 7), num_classes=classes).eval()
        check(head(x), copy.deepcopy(head).double()(x.double()), spec)
        ahead = milliseconds({"": forward(head, x)}, 0.2)[""]
        jobs = [step(head.train(), each, head) for each in (x, larger)]
        small, large = milliseconds(dict(zip("ab", jobs, strict=True)), 0.2).values()
        cells = [
            f"{ahead:.2f}",
            f"{small:.2f}",
            f"{small / whole:.1%}",
            f"{peak(jobs[0]) / MIB:.1f}",
        ]
        rows.append([f"`{spec}`", *cells, f"{large / small:.1f}×"])
    header = "Head on 512×7×7 | Forward, ms | Step, ms | Of the backbone | Peak, MiB | Step at 10 N"
    table(header, rows)


def chunks(batch: int) -> None:
    model, rows = fgblocks.build_model("each(resnet18)+actionvlad", input_size=96).eval(), []
    for frames in (20, 200):
        clip = torch.randn(1, frames, 3, 96, 96)
        jobs = [forward(model, clip), forward(lambda x: model.forward_chunks(x.split(5, 1)), clip)]
        check(jobs[1](), jobs[0]().double(), "pooling by chunks")
        rows.append([str(frames), *(f"{peak(job) / MIB:.1f}" for job in jobs)])
    table("Frames at 96 px | One pass, peak MiB | Five at a time, peak MiB", rows)


def fresh(program: str) -> list[str]:
    start = "import time, torch\n"
    return subprocess.check_output([sys.executable, "-c", start + program], text=True).split()


def whiten(batch: int) -> None:
    program = """
import fgblocks
x, model = torch.randn(2000, 32768), fgblocks.build_head("whiten(dim={})", (32768,))
start = time.perf_counter()
fgblocks.calibrate(model, x.split(100))
seconds = time.perf_counter() - start
# getrusage would give the parent's peak, which a child inherits.
kilobytes = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(f"{{seconds:.1f}}", int(kilobytes) // 1024)
"""
    rows = [[str(width), *fresh(program.format(width))] for width in (512, 1999)]
    table("Whiten 2,000 × 32,768 to | Seconds, all cores | Whole process, MiB", rows)


def imports(batch: int) -> None:
    program = """
start = time.perf_counter()
from fgblocks import ActionVLADPool, GhostVLADPool, NetVLADPool
print(f"{time.perf_counter() - start:.3f}")
"""
    table("Seconds that importing the VLAD pools adds to torch", [fresh(program)])


def main() -> None:
    parts = {f.__name__: f for f in (netvlad, fourier, tree, heads, chunks, whiten, imports)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    gpu = arguments.device != "cpu"
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if gpu:
        torch.set_default_device(arguments.device)
    with torch.autocast("cuda" if gpu else "cpu", torch.bfloat16, enabled=gpu, cache_enabled=False):
        for name in arguments.parts:
            parts[name](64 if gpu else 4)


if __name__ == "__main__":
    main()

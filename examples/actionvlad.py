"""ActionVLAD on synthetic video: photos of four classes that move in four directions.

A label is a class and a direction together, so RGB or flow alone should get about a quarter right.
Each clip has its own photo, or flow would recognise it by where it has texture.
FOLDER holds train/<class>/ and test/<class>/. Needs the `video` extra.
"""

import itertools
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import av
import torch
from common import arguments, fit, percent
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

import fgblocks
from fgblocks.workflows.video import read_clip

DIRECTIONS = [(1, 0), (-1, 0), (0, 1), (0, -1)]


def write_clip(path: Path, photo: Image.Image, direction: tuple[int, int], size: int) -> None:
    """A window that drifts over the photo, from a random place at a random speed."""
    photo = ImageOps.fit(photo, (3 * size // 2,) * 2)
    x, y = (random.uniform(0.15, 0.35) * size for _ in range(2))
    speed = random.uniform(0.03, 0.05) * size
    with av.open(path, "w") as video:
        stream = video.add_stream("mpeg4", rate=10, width=size, height=size, bit_rate=10**6)
        for time in range(-2, random.randint(1, 3)):
            left, top = (
                round(p + time * speed * d) for p, d in zip((x, y), direction, strict=True)
            )
            window = photo.crop((left, top, left + size, top + size))
            video.mux(stream.encode(av.VideoFrame.from_image(window)))
        video.mux(stream.encode())


def main() -> None:
    args = arguments(__doc__, size=96, epochs=4, clips=7, clusters=16, stage="layer3")
    random.seed(0)
    names = random.sample(sorted(path.name for path in (args.folder / "train").glob("*/")), 4)
    backbone, pool = f"{args.backbone}(stage={args.stage})", f"actionvlad(clusters={args.clusters})"
    rgb, flow = f"channels({backbone},stop=3)", f"channels({backbone},start=3)"
    specs = {
        "concat": f"each(concat({rgb},{flow}))+{pool}",
        "early": f"union(each({rgb}),each({flow}))+{pool}",
        "late": f"mean(each({rgb})+{pool}+classifier,each({flow})+{pool}+classifier,weights=[1,2])",
        "RGB alone": f"each({rgb})+{pool}",
        "flow alone": f"each({flow})+{pool}",
    }
    options = {"num_classes": 16, "in_chans": 5, "input_size": args.size}
    models = {
        k: fgblocks.build_model(v, pretrained=args.pretrained, **options) for k, v in specs.items()
    }

    def clips(split: str) -> Iterator[tuple[torch.Tensor, int]]:
        photos = {
            n: itertools.cycle(sorted((args.folder / split / n).glob("*.jpg"))) for n in names
        }
        labels = list(enumerate(itertools.product(names, DIRECTIONS)))
        with tempfile.TemporaryDirectory() as folder:
            for label, (name, direction) in labels * args.clips:
                photo = Image.open(next(photos[name])).convert("RGB")
                write_clip(path := Path(folder, "clip.mp4"), photo, direction, args.size)
                yield read_clip(path, models["concat"], frames=3), label

    train = DataLoader(list(clips("train")), 16, shuffle=True, collate_fn=fgblocks.collate_sets)
    test = fgblocks.collate_sets(list(clips("test")))

    for name, model in models.items():
        model.freeze_backbone()
        fgblocks.calibrate(model, train)
        fit(fgblocks.Objective(model), train.__iter__, args.epochs)
        chunks = zip(test["input"].split(1, 1), test["mask"].split(1, 1), strict=True)
        predicted = model.forward_chunks(chunks).argmax(1)  # a frame at a time
        print(f"{name}: top-1 {percent(torch.eq(predicted, test['label']))}", flush=True)


if __name__ == "__main__":
    main()

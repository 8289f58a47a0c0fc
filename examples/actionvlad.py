"""ActionVLAD on synthetic video: four photos that each move in four directions.

A label is a photo and a direction together, so neither RGB nor flow can tell it alone.
FOLDER holds at least four photos. Needs the `video` extra.
"""

import itertools
import random
import tempfile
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
    photo = ImageOps.fit(photo, (2 * size, 2 * size))
    x, y = (random.uniform(0.3, 0.7) * size for _ in range(2))
    speed = random.uniform(0.03, 0.07) * size
    with av.open(path, "w") as video:
        stream = video.add_stream("mpeg4", rate=10, width=size, height=size, bit_rate=10**6)
        for time in range(-3, random.randint(1, 4)):
            left, top = (
                round(p + time * speed * d) for p, d in zip((x, y), direction, strict=True)
            )
            window = photo.crop((left, top, left + size, top + size))
            video.mux(stream.encode(av.VideoFrame.from_image(window)))
        video.mux(stream.encode())


def main() -> None:
    args = arguments(__doc__, size=64, epochs=6, clips=6, clusters=16)
    random.seed(0)
    photos = random.sample(sorted(args.folder.rglob("*.jpg")), 4)
    backbone, pool = f"{args.backbone}(stage=layer2)", f"actionvlad(clusters={args.clusters})"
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

    clips = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clip.mp4")
        for _ in range(2 * args.clips):
            for label, (photo, direction) in enumerate(itertools.product(photos, DIRECTIONS)):
                write_clip(path, Image.open(photo).convert("RGB"), direction, args.size)
                clips.append((read_clip(path, models["concat"], frames=4), label))
    half = len(clips) // 2
    train = DataLoader(clips[:half], 16, shuffle=True, collate_fn=fgblocks.collate_sets)
    test = fgblocks.collate_sets(clips[half:])

    for name, model in models.items():
        model.freeze_backbone()
        fgblocks.calibrate(model, train)
        fit(fgblocks.Objective(model), train.__iter__, args.epochs)
        chunks = zip(test["input"].split(1, 1), test["mask"].split(1, 1), strict=True)
        predicted = model.forward_chunks(chunks).argmax(1)  # a frame at a time
        print(f"{name}: top-1 {percent(torch.eq(predicted, test['label']))}", flush=True)


if __name__ == "__main__":
    main()

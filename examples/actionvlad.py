"""ActionVLAD on synthetic video: photos of four classes that move in four directions.

A label is a class and a direction together, so RGB or flow alone should get about a quarter right.
Each clip has its own photo, or flow would recognise it by where it has texture.
FOLDER holds train/<class>/ and test/<class>/. Needs the `video` extra.
"""

import itertools
import random
import tempfile
from pathlib import Path

import av
from common import arguments
from PIL import Image, ImageOps

import fgblocks

DIRECTIONS = {"left": (1, 0), "right": (-1, 0), "up": (0, 1), "down": (0, -1)}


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


def write_clips(photos: Path, out: Path, count: int, size: int) -> None:
    """Writes `count` clips into each out/<split>/<class and direction>/."""
    names = random.sample(sorted(path.name for path in (photos / "train").glob("*/")), 4)
    for split, name in itertools.product(("train", "test"), names):
        paths = itertools.cycle(sorted((photos / split / name).glob("*.jpg")))
        for index, (word, direction) in itertools.product(range(count), DIRECTIONS.items()):
            folder = out / split / f"{name} moving {word}"
            folder.mkdir(parents=True, exist_ok=True)
            photo = Image.open(next(paths)).convert("RGB")
            write_clip(folder / f"{index}.mp4", photo, direction, size)


def main() -> None:
    args = arguments(__doc__, size=96, epochs=4, clips=7, clusters=16, stage="layer3")
    backbone, pool = f"{args.backbone}(stage={args.stage})", f"actionvlad(clusters={args.clusters})"
    rgb, flow = f"channels({backbone},stop=3)", f"channels({backbone},start=3)"
    specs = {
        "concat": f"each(concat({rgb},{flow}))+{pool}",
        "early": f"union(each({rgb}),each({flow}))+{pool}",
        "late": f"mean(each({rgb})+{pool}+classifier,each({flow})+{pool}+classifier,weights=[1,2])",
        "RGB alone": f"each({rgb})+{pool}",
        "flow alone": f"each({flow})+{pool}",
    }
    with tempfile.TemporaryDirectory() as clips:
        write_clips(args.folder, Path(clips), args.clips, args.size)
        for name, spec in specs.items():
            trained = fgblocks.train(
                spec,
                clips,
                pretrained=args.pretrained,
                input_size=args.size,
                in_chans=5,  # RGB and one field of flow
                frames=3,
                mirror=False,  # A mirror would turn left into right.
                epochs=args.epochs,
                head_epochs=args.epochs,
                batch_size=16,
            )
            print(f"{name}: top-1 {trained.test['top1']:.1f}", flush=True)


if __name__ == "__main__":
    main()

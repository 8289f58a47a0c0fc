"""Write scikit-learn's bundled digits as FOLDER/train/<digit>/ and FOLDER/test/<digit>/."""

import argparse
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root, digits = parser.parse_args().folder, load_digits()
    for index, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = root / ("test" if index % 3 == 0 else "train") / str(digit)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype("uint8")).save(folder / f"{index}.png")


if __name__ == "__main__":
    main()

"""AKEN or ACNet: train a head on a frozen backbone, save the model and open it again.

FOLDER holds train/<class>/ and test/<class>/. For ACNet: --head "(stage=layer3)+acnet"
"""

import torch
from common import arguments, fit, percent
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import fgblocks


def main() -> None:
    args = arguments(__doc__, size=224, epochs=3, head="+aken", out="run")
    train, test = (ImageFolder(args.folder / split) for split in ("train", "test"))
    assert train.classes == test.classes, "both splits need the same class folders"
    model = fgblocks.build_model(
        args.backbone + args.head,
        class_names=train.classes,
        pretrained=args.pretrained,
        input_size=args.size,
    )
    model.freeze_backbone()
    train.transform = model.create_transform(True, scale=(0.5, 1), color_jitter=0)
    loader = DataLoader(train, batch_size=32, shuffle=True)

    fgblocks.calibrate(model, [batch for batch, _ in zip(loader, range(8), strict=False)])
    objective = fgblocks.Objective(model)
    fit(objective, lambda: ({"input": x, "label": y} for x, y in loader), args.epochs)
    model.save_pretrained(args.out)

    model = fgblocks.load_model(args.out)
    test.transform = model.create_transform()
    with torch.no_grad():
        right = torch.cat([model(x).argmax(1) == y for x, y in DataLoader(test, 32)])
    print(f"{model.spec}, reloaded: top-1 {percent(right)}")


if __name__ == "__main__":
    main()

"""What fine-tuning adds to each head, and what the backbone's BatchNorm statistics take away.

    python benchmarks/finetune.py FOLDER

FOLDER is as for birds.py. A third of the training photos is scored; the test photos are not read.
"""

import argparse
import copy
from pathlib import Path

import torch

import fgblocks
from fgblocks.workflows import knowledge
from fgblocks.workflows.data import read_splits
from fgblocks.workflows.engine import Phase, Settings, calibration_batches, score, start
from fgblocks.workflows.views import Views


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=3, help="of each phase")
    arguments = parser.parse_args()
    splits = read_splits(arguments.folder, needs_test=False, val_share=1 / 3)
    names, photos = splits.class_names, [*splits.train, *splits.val]
    train, val = range(len(splits.train)), range(len(splits.train), len(photos))
    table = knowledge.from_table(arguments.folder / "class_attributes.csv", names)
    accelerator, settings = start(), Settings()

    def fit(model: fgblocks.Model, views: Views, first_view: int) -> float:
        phase = Phase(accelerator, model, views, train, arguments.epochs, settings)
        for epoch in range(arguments.epochs):
            phase.train(epoch, lambda _, view=first_view + epoch: view, "training")
        return score(accelerator, model, views, val, settings).top1

    print("| Head | Frozen | New statistics alone | Fine-tuned | Fine-tuned, statistics kept |")
    semantic = f"+avg+semantic(dims=[{len(table[names[0]])}])"
    for head in ("+avg", "+aken", "(stage=layer3)+netvlad", semantic):
        torch.manual_seed(0)
        model = fgblocks.build_model(
            f"resnet18.a1_in1k{head}", class_names=names, pretrained=True, input_size=arguments.size
        )
        views = Views(photos, model.pretrained_cfg, names)
        batches = calibration_batches(views, train, settings)
        fgblocks.calibrate(model, batches, resources={"class_embeddings": table})
        model.freeze_backbone()
        scores = [fit(model, views, 2)]
        model.freeze_backbone(False)

        shifted, held = copy.deepcopy(model), copy.deepcopy(model)
        order = torch.randperm(len(train)).split(settings.batch_size)
        images = (torch.stack([views[int(i), 2]["input"] for i in rows]) for rows in order[:8])
        torch.optim.swa_utils.update_bn(images, shifted.steps.backbone)
        scores.append(score(accelerator, shifted, views, val, settings).top1)

        held.freeze_backbone(False, keep_statistics=True)
        scores += [fit(each, views, 2 + arguments.epochs) for each in (model, held)]
        print(f"| `{head}` | {' | '.join(f'{s:.1f}' for s in scores)} |", flush=True)


if __name__ == "__main__":
    main()

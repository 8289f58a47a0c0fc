"""Run by torchrun: trains with every kind of head, and compares the ranks after each epoch."""

import sys
from pathlib import Path

import torch
from accelerate.utils import gather_object

import fgblocks
from fgblocks.workflows import engine, train
from fgblocks.workflows.data import read_splits

HEADS = (
    "mean(concat(avg,max,gem,netvlad(clusters=2),ghostvlad(clusters=2),actionvlad(clusters=2),aken)"
    "+whiten(dim=8)+linear+bn+dropout+l2+box+classifier,acnet(width=8),avg+semantic)"
)


def main(data, out):
    accelerator, score = engine.start(), train.score

    def compare_ranks(accelerator, model, *arguments):
        first, second = gather_object([model.state_dict()])
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        return score(accelerator, model, *arguments)

    train.score = compare_ranks
    splits = read_splits(data / "images.csv", needs_test=True)
    del splits.train[0], splits.test[0]  # odd counts, which two ranks cannot share evenly
    settings = engine.Settings(batch_size=3, accumulate=2)
    job = train.Job(f"test_resnet+{HEADS}", 3, 1, False, False, 64, settings)
    phases = [epoch.phase for epoch in train.train(accelerator, job, splits, out, False, {})]
    labels = train.score_best(accelerator, out, splits, settings).labels
    assert sorted(labels) == [splits.class_names.index(photo.label) for photo in splits.test]
    assert fgblocks.load_model(out).class_names == splits.class_names
    if accelerator.is_main_process:
        print(accelerator.num_processes, *phases, len(labels))
    accelerator.end_training()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

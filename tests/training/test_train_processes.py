import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import TINY, assert_equal_to, python
from tests.photos import write_places

pytestmark = pytest.mark.slow


def test_two_ranks_stay_identical_and_count_each_photo_once(photos, tmp_path):
    # Odd counts, which two ranks cannot share evenly.
    table = shutil.copytree(photos, tmp_path / "photos") / "images.csv"
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([header, *rows[1:-1]]))
    data = table, write_places(tmp_path / "places", alike=3) / "images.csv", tmp_path / "run"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = Path(__file__).with_name("two_ranks.py")
    output = python(*launcher, f"--master-port={port}", script, *data, timeout=300)
    assert output.endswith("2 head fine-tuning fine-tuning 11\n")


def test_a_killed_run_ends_as_an_unbroken_one(photos, tmp_path):
    def command(out):
        options = ["--no-pretrained", "--input-size=64", "--epochs=8", "--resume"]
        return [
            "-m",
            "fgblocks",
            "train",
            f"{TINY}+gem",
            f"--data={photos}",
            f"--out={out}",
            *options,
        ]

    with subprocess.Popen(
        [sys.executable, *command(tmp_path / "killed")], stdout=subprocess.PIPE
    ) as run:
        next(line for line in run.stdout if line.startswith(b"Epoch 3/"))
        run.kill()
    assert "Epoch 1/" not in python(*command(tmp_path / "killed"))
    python(*command(tmp_path / "whole"))
    assert_equal_to(
        *(torch.load(tmp_path / n / "checkpoint.pt")["model"] for n in ("killed", "whole")), 0
    )

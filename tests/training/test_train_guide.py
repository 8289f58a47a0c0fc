"""The commands of the guide to sets and video, on generated data and with a tiny backbone."""

import re
import shlex

import numpy as np
import pytest

from tests.helpers import ROOT, TINY, run
from tests.photos import write_clips, write_sets


@pytest.mark.slow
def test_the_guide_to_sets_and_video_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sets(tmp_path / "sets")
    write_clips(tmp_path / "clips")
    page = (ROOT / "docs/sets-and-video.md").read_text().replace("\\\n", "")
    commands = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S))
    for line in commands.replace("resnet18", f"{TINY}(stage=layer1)").splitlines():
        _, command, *arguments = shlex.split(line)
        builds = command in ("fit", "train")
        output = run(command, *arguments, *["--no-pretrained", "--input-size=32"] * builds)
        if builds or command == "evaluate":
            assert float(re.findall(r"top-?1:? ([\d.]+\d)", output)[-1]) >= 75, line
    assert len(np.load("clips.npy")) == 8

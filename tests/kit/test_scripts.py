"""A block that is still a script: `--import`, and models that outlive its becoming a plugin."""

import json
import shlex
import sys
from pathlib import Path

import pytest
import torch

import fgblocks
from fgblocks.spec import registry
from tests.helpers import python, run

SCRIPT = """
import fgblocks, torch

class Pool(torch.nn.Module):
    def forward(self, x):
        return x.mean((2, 3))

@fgblocks.block(takes="map", gives="vector")
def mine(ctx):
    return Pool()

fgblocks.register("mine", mine)
if __name__ == "__main__":
    raise SystemExit("the main part ran")
"""
STEM = "test_resnet(channels=[8,8,8,8])"
SMALL = ["--no-pretrained", "--input-size", 32]


@pytest.fixture(autouse=True)
def script(register, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (path := tmp_path / "my_head.py").write_text(SCRIPT)
    return path


def test_the_flag_goes_before_or_after_and_repeats():
    Path("beside.py").write_text("NAME = 'other'")
    Path("b.py").write_text("import beside" + SCRIPT.replace('"mine"', "beside.NAME"))
    listed = run("--import", "my_head.py", "list", "--import", "b.py")
    assert "mine" in listed and "other" in listed
    assert "passed  compile" in run("check", "mine", "--import", "my_head.py")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import json\njson.loads('')", "bad.py, line 2: JSONDecodeError"),
        ("\n\ndef", "(bad.py, line 3)"),
        ("import sys\nsys.exit(0)", "bad.py, line 2: SystemExit"),
    ],
)
def test_an_error_names_the_file_and_the_line(text, message):
    assert "there is none at bad.py" in run("list", "--import", "bad.py", status=1)
    Path("bad.py").write_text(text)
    assert message in run("list", "--import", "bad.py", status=1)
    assert "--import" in run("--import", "bad.py", "list", "--help")


def test_a_fit_guards_its_script_and_saves_no_path_to_it(photos, script, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(photos.parent)
    out, result = tmp_path / "model", tmp_path / "fit.json"
    fit = ["fit", f"{STEM}+mine", f"{STEM}+acnet", "--data", photos, "--out", out, *SMALL]
    assert "is an input" in run(*fit, "--import", script, "--json", script, status=1)
    run(*fit, "--import", script, "--json", result)
    assert "--import SCRIPT" in (out / "README.md").read_text()
    assert not any(b"my_head" in file.read_bytes() for file in out.iterdir())
    flag = shlex.split(json.loads(result.read_text())["needs_training"][0]["command"])[-2:]
    assert flag == ["--import", "~/my_head.py"]
    registry._registered.clear()
    assert "--import FILE.py, install its plugin" in run("show", out, status=1)
    assert "_local:mine" in run("show", out, *flag)


def test_the_cache_does_not_outlive_an_edit(photos, script):
    def weights(*flags):
        fit = ["fit", f"{STEM}+mine", "--data", photos, "--out", "model", "--overwrite", *SMALL]
        run(*fit, "--import", script, *flags)
        return fgblocks.load_model("model").get_classifier().state_dict()

    weights("--cache", "cache")
    script.write_text(SCRIPT.replace("x.mean(", "x.flip(1).amax("))
    torch.testing.assert_close(weights("--cache", "cache"), weights("--cache", "fresh"))


def test_a_model_loads_whether_its_block_is_a_script_or_a_plugin(script, tmp_path, monkeypatch):
    run("list", "--import", script)
    fgblocks.build_head("mine", (4, 2, 2)).save_pretrained("as_script")
    registry._registered.clear()
    (info := tmp_path / "site/my_plugin-1.dist-info").mkdir(parents=True)
    (info / "entry_points.txt").write_text("[fgblocks.blocks]\nmine = my_head:mine")
    x = torch.randn(3, 4, 2, 2)
    with monkeypatch.context() as installed:
        installed.syspath_prepend(info.parent)
        assert torch.equal(fgblocks.load_model("as_script")(x), x.mean((2, 3)))
        run("list", "--import", script)  # It is the plugin's own file, so there is no clash.
        fgblocks.build_head("mine", (4, 2, 2)).save_pretrained("as_plugin")
    assert "--import FILE.py, or install" in run("show", "as_plugin", status=1)
    run("show", "as_plugin", "--import", script)
    assert torch.equal(fgblocks.load_model("as_plugin")(x), x.mean((2, 3)))
    with pytest.raises(fgblocks.SpecError, match="came from fgblocks"):
        fgblocks.build_head("_local:avg", (4, 2, 2))


@pytest.mark.slow
def test_two_ranks_with_spawned_workers(photos):
    Path("spawning.py").write_text(
        "import multiprocessing\nmultiprocessing.set_start_method('spawn', force=True)"
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    fit = ["fit", f"{STEM}+mine", "--data", photos, "--out", "model", *SMALL, "--workers", 1]
    imports = ["--import", "spawning.py", "--import", "my_head.py"]
    python(*launcher, "--nproc-per-node=2", "-m", "fgblocks", *imports, *fit, timeout=300)
    assert "_local:mine" in run("show", "model", "--import", "my_head.py")


def test_the_advice_to_train_names_the_flag(photos):
    fit = ["fit", f"{STEM}+acnet", "--data", photos, "--out", "model", *SMALL]
    assert "--import" not in run(*fit, status=1)
    assert "the same --import, --data" in run(*fit, "--import", "my_head.py", status=1)

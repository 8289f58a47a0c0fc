"""The files in a model's folder: which of them fgblocks wrote, and which belong to its run."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..files import check_replaceable, locked

CONFIG, WEIGHTS, CHECKPOINT, LOGS = "config.json", "model.safetensors", "checkpoint.pt", "logs"
RECIPE, EVENTS_SUFFIX = "recipe.toml", ".fgblocks"
# The folders in which this process is training. A model that is saved there is the run's own.
_running: set[Path] = set()


def check_model_files(folder: Path) -> None:
    """Refuse a folder whose config or weights are not those of a model of ours."""
    check_replaceable(folder / CONFIG, _is_config)
    if not holds_model(folder):  # A kill in a first save leaves the weights alone.
        check_replaceable(folder / WEIGHTS, _is_weights)


def holds_model(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and _is_config(folder / CONFIG)


def is_checkpoint(path: Path) -> bool:
    """Whether `train` wrote it, by the keys in its pickle, which is not loaded."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        pickles = [archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")]
        return all(key in b"".join(pickles) for key in (b"format", b"identity", b"done"))
    return False


@contextmanager
def claimed(out: Path, overwrite: bool, resume: bool) -> Iterator[None]:
    """Hold `out` for one run, unless that would replace an earlier one unasked."""
    with locked(out):
        check_model_files(out)
        resumable = (out / CHECKPOINT).exists()
        if not (resume and resumable):  # `read_checkpoint` says what is wrong with that one.
            check_replaceable(out / CHECKPOINT, is_checkpoint)
            check_replaceable(out / RECIPE)
            if not overwrite and (resumable or holds_model(out)):
                way = "--resume continues it" if resumable else "it cannot be resumed"
                raise ValueError(f"{out} already holds a run: {way}, and --overwrite replaces it")
        _running.add(place := out.resolve())
        try:
            yield
        finally:
            _running.remove(place)


def log_scalars(out: Path, epoch: int, scalars: Mapping[str, float]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    if epoch == 1:
        _remove_logs(out)  # of an overwritten run
    # The purge hides what a killed run logged for this epoch and later ones.
    with SummaryWriter(str(out / LOGS), purge_step=epoch, filename_suffix=EVENTS_SUFFIX) as writer:
        for name, value in scalars.items():
            writer.add_scalar(name, value, epoch)


def remove_run(folder: Path) -> None:
    """Delete the run that made the folder's model, which `--resume` would otherwise bring back."""
    if folder.resolve() not in _running:
        _remove_logs(folder)
        with suppress(ValueError):  # It is the user's.
            check_replaceable(folder / RECIPE)
            (folder / RECIPE).unlink(missing_ok=True)
        if is_checkpoint(folder / CHECKPOINT):
            (folder / CHECKPOINT).unlink()


def _remove_logs(folder: Path) -> None:
    for events in folder.glob(f"{LOGS}/events.out.tfevents.*{EVENTS_SUFFIX}"):
        events.unlink()
    with suppress(OSError):  # It holds files of the user's, or is not there.
        (folder / LOGS).rmdir()


def _is_config(path: Path) -> bool:
    return b'"resolved_spec":' in path.read_bytes()  # also of one that is damaged


def _is_weights(path: Path) -> bool:
    with suppress(SafetensorError), safe_open(path, "pt") as file:
        parts = {key.partition(".")[0] for key in file.keys()}  # noqa: SIM118
        return file.metadata() == {"format": "pt"} and parts <= {"steps", "photos"}
    return False

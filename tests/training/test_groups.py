"""Bursts and copies, with arbitrary labels that must score chance."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

import fgblocks
from fgblocks.data import duplicates, neighbours
from fgblocks.data.examples import Example
from fgblocks.data.lookalikes import sketching
from fgblocks.data.reading import read_data
from tests.helpers import TINY, LargestTensor, run
from tests.photos import write_rows
from tests.training.vectors import PLAIN, noise, pixels, splits, write_photo, write_table

pytestmark = pytest.mark.usefixtures(pixels.__name__)

BURST = np.arange(300) // 5
SHOTS = noise(60)[BURST] + 0.35 * noise(300, seed=1)
SMALL = {"pretrained": False, "input_size": 32, "precision": "no"}


def texture(seed):
    cells = np.random.default_rng(seed).integers(0, 255, (8, 8, 3), "uint8")
    return Image.fromarray(cells).resize((48, 48))


def edited(image):
    ImageOps.mirror(image).resize((44, 44)).save(file := io.BytesIO(), "JPEG", quality=60)
    return Image.open(file)


@pytest.mark.parametrize("source", ["column", "folders", "found", "none"])
def test_bursts_with_arbitrary_labels_score_chance(tmp_path, source):
    if source == "folders":
        for row, vector in enumerate(SHOTS):
            write_photo(tmp_path / f"{BURST[row] % 4}/{BURST[row]}/{row}.png", vector)
        data = tmp_path
    else:
        named = {} if source == "found" else {"group": BURST}
        data = write_table(tmp_path, SHOTS, label=BURST % 4, **named)
    fitted = fgblocks.fit(PLAIN, data, groups=source if source in ("folders", "none") else "auto")
    (record,), count = fitted.ranking, 300 if source == "none" else 60
    assert fitted.groups == {
        "source": source,
        "count": pytest.approx(count, abs=5 * (source == "found")),
    }
    if source == "none":
        assert record["top1"] > 70
    else:
        assert record["top1"] < 45
        assert record["interval"][1] - record["interval"][0] > 15, "it counts bursts"


def test_the_folds_hold_out_the_bursts_of_one_day_together(tmp_path):
    """The label is the day's, and arbitrary. Its three bursts are too far apart to be linked."""
    day = BURST // 3
    vectors = 0.55 * noise(20, seed=2)[day] + 0.7 * noise(60)[BURST] + 0.15 * noise(300, seed=1)
    found = fgblocks.fit(PLAIN, write_table(tmp_path, vectors, label=day % 4))
    named = fgblocks.fit(PLAIN, write_table(tmp_path, vectors, label=day % 4, group=BURST))
    assert found.groups["source"] == "found" and found.groups["count"] > 30
    assert found.folds.value < 45 and named.folds.value > 50


@pytest.mark.parametrize("named", [True, False])
def test_train_and_compare_hold_out_whole_bursts(tmp_path, named):
    """Only a dozen bursts are held out, so there are as many classes, of which chance gets 8%."""
    table = write_table(tmp_path, SHOTS, label=BURST % 12, **({"group": BURST} if named else {}))
    assert fgblocks.train(PLAIN, table, epochs=1, head_epochs=1).validation["top1"] < 35
    assert fgblocks.compare(PLAIN, table, epochs=1)[0]["top1"] < 35
    assert fgblocks.compare(PLAIN, table, epochs=1, groups="none")[0]["top1"] > 70


def test_the_search_for_descriptors_does_not_count_a_photos_own_burst(tmp_path):
    table = write_table(tmp_path, SHOTS, label=BURST % 12, group=BURST)
    ranking = fgblocks.fit([PLAIN, f"{PLAIN}+l2"], table, task="retrieval").ranking
    assert ranking[0]["recall@1"] < 40


@pytest.mark.parametrize("apart", [0.0, 0.5, 3.0])
def test_independent_photos_and_easy_classes_stand_alone(tmp_path, apart):
    labels = np.arange(120) % 4
    vectors = (apart * noise(4, seed=2)[labels] + noise(120)) / (1 + apart)
    assert fgblocks.fit(PLAIN, write_table(tmp_path, vectors, label=labels)).groups["count"] == 120


def test_the_test_interval_counts_bursts_and_a_divided_group_is_not_fitted_on(tmp_path, caplog):
    split = splits(train=152, test=148)
    fitted = fgblocks.fit(PLAIN, write_table(tmp_path, SHOTS, label=BURST % 4, split=split))
    assert fitted.test["groups"] == pytest.approx(30, abs=2)
    assert fitted.test["interval"][1] - fitted.test["interval"][0] > 20
    read = read_data(write_table(tmp_path, SHOTS, label=BURST % 4, split=split, group=BURST))
    assert [len(read.split(name)) for name in ("train", "test")] == [150, 148]
    assert "1 group is in more than one split" in caplog.text
    assert "30 (test and train)" in caplog.text
    table = write_table(tmp_path, SHOTS, label=BURST % 4, split=split, group=BURST % 4)
    with pytest.raises(ValueError, match=r"4 groups are in more than one split.*--groups none"):
        read_data(table)
    assert len(read_data(table, groups="none")) == 300


@pytest.mark.parametrize("in_bursts", [False, True])
def test_test_photos_are_grouped_only_if_the_training_photos_are(tmp_path, in_bursts):
    vectors = np.concatenate([SHOTS[:150] if in_bursts else noise(150, seed=3), SHOTS[150:]])
    table = write_table(tmp_path, vectors, label=BURST % 4, split=splits(train=150, test=150))
    fitted = fgblocks.fit(PLAIN, table)
    assert fitted.examples.grouping == ("found" if in_bursts else "none")
    assert fitted.test.get("groups") == (pytest.approx(30, abs=2) if in_bursts else None)
    assert fgblocks.evaluate(fitted.model, table).get("groups") == fitted.test.get("groups")


def test_an_interval_over_groups_covers_the_truth():
    examples = [Example(None, group=str(row // 10)) for row in range(300)]
    covered = 0
    for _ in range(200):
        right = torch.rand(300) < (torch.rand(30) < 0.7).repeat_interleave(10) * 0.9 + 0.05
        low, high = fgblocks.Score("top1", examples, right.float(), right).interval
        covered += low < 68 < high
    assert 180 <= covered <= 198


def test_a_near_copy_is_named_and_the_score_is_given_without_it(tmp_path):
    for number in range(36):
        folder = tmp_path / ("train" if number < 24 else "test") / "abcd"[number % 4]
        folder.mkdir(parents=True, exist_ok=True)
        texture(number).save(folder / f"{number}.png")
    edited(texture(1)).save(tmp_path / "test/b/copy.png")
    fitted = fgblocks.fit(f"{TINY}(stage=layer1)+gem", tmp_path, **SMALL)
    assert fitted.duplicates == [
        [str(tmp_path / "train/b/1.png"), str(tmp_path / "test/b/copy.png")]
    ]
    (tmp_path / "test/b/copy.png").unlink()
    clean = fgblocks.evaluate(fitted.model, tmp_path)
    assert fitted.test["without_duplicates"] == {"photos": 12, "top1": clean["top1"]}
    assert "without_duplicates" not in clean


def test_two_files_of_one_shot_stay_in_one_fold(tmp_path):
    for number in range(40):
        (folder := tmp_path / "abcd"[number % 4]).mkdir(exist_ok=True)
        texture(number).save(folder / f"{number}.jpg")
        texture(number).save(folder / f"{number}.tif")
    fitted = fgblocks.fit(f"{TINY}+gem", tmp_path, **SMALL)
    assert fitted.groups["count"] == 40
    assert fitted.examples.grouping == "none", "copies are no bursts"
    assert fitted.ranking[0]["top1"] < 50


def test_frames_of_a_fixed_camera_are_no_copies_and_no_matrix_of_pairs_is_held(monkeypatch):
    rng, scene = np.random.default_rng(0), duplicates.thumbnail(texture(0))
    frames = [
        (scene + rng.normal(0, 2, scene.shape)).clip(0, 255).astype("uint8") for _ in range(400)
    ]
    monkeypatch.setattr(neighbours, "HELD", 4000)
    monkeypatch.setattr(duplicates, "AT_ONCE", 40)
    with LargestTensor() as largest:
        assert duplicates.near_copies([*frames, frames[7][:, ::-1]]) == [(7, 400)]
    assert largest.elements <= 401 * duplicates.SIDE**2


def test_cells_find_the_copies_that_all_pairs_do_among_the_frames_of_a_camera(monkeypatch):
    rng = np.random.default_rng(0)
    photos = rng.uniform(0, 255, (1500, duplicates.SIDE, duplicates.SIDE))
    photos[750:] = rng.normal(photos[-1], 12, photos[750:].shape)
    copies = [*rng.normal(photos[:20], 8), *rng.normal(photos[20:40, :, ::-1], 8), photos[900]]
    thumbnails = [photo.clip(0, 255).astype("uint8") for photo in (*photos, *copies)]
    planted = [(row, number) for number, row in enumerate([*range(40), 900], 1500)]
    assert duplicates.near_copies(thumbnails) == planted
    monkeypatch.setattr(neighbours, "MOST_EXACT", 0)
    monkeypatch.setattr(neighbours, "CELL", 128)
    assert duplicates.near_copies(thumbnails) == planted


def test_cells_give_a_row_each_of_its_neighbours_once(monkeypatch):
    monkeypatch.setattr(neighbours, "MOST_EXACT", 0)
    points = torch.nn.functional.normalize(torch.randn(1200, 4))
    exact = (points.double() @ points.double().T).fill_diagonal_(-1).topk(5)
    assert (neighbours.nearest_others(points, 5, -1, 32)[0] - exact.values).abs().max() < 1e-5


def board(square, piece):
    image = Image.fromarray(np.kron(np.indices((8, 8)).sum(0) % 2 * 90 + 90, np.ones((32, 32))))
    image = Image.blend(image.convert("RGB"), texture(0).resize(image.size), 0.2)
    x, y = 32 * (square % 4) + 16, 64 * (square // 4) + 48
    ImageDraw.Draw(image).regular_polygon((x, y, 9), piece, fill=(250, 250, 240))
    return image


def test_pieces_on_one_square_are_no_copies_but_edited_photos_are(tmp_path):
    def save(image, name, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / name, **options)

    for square in range(12):
        save(board(square, 4 + square % 2), f"train/{4 + square % 2}/{square}.png")
        save(board(square, 5 - square % 2), f"test/{5 - square % 2}/{square}.png")
    assert not any(example.copy_of for example in read_data(tmp_path))
    save(board(0, 4).resize((200, 200)), "test/4/resized.png")
    save(ImageOps.mirror(board(1, 5)), "test/5/mirrored.png")
    save(board(2, 4), "test/4/saved.jpg", quality=60)
    save(board(3, 5).resize((220, 220)), "test/other/mislabelled.jpg", quality=85)
    found = {e.path.stem: e.copy_of.stem for e in read_data(tmp_path) if e.copy_of}
    assert found == {"resized": "0", "mirrored": "1", "saved": "2", "mislabelled": "3"}


def test_a_mirror_image_with_another_label_is_no_copy(tmp_path):
    for name, image in {
        "train/left": texture(0),
        "test/right": ImageOps.mirror(texture(0)),
    }.items():
        (tmp_path / name).mkdir(parents=True)
        image.save(tmp_path / name / "0.png")
    assert not any(example.copy_of for example in read_data(tmp_path))


@pytest.mark.parametrize("size", [(240, 320), (64, 64)])
@pytest.mark.parametrize(
    ("backbone", "width"),
    [
        (f"{TINY}(channels=[64,40,8,8])", 64 + 40),
        ("swin_tiny_patch4_window7_224(embed_dim=24,depths=[1,1,1,1])", 48 + 96),
    ],
)
def test_a_sketch_has_a_value_for_each_channel(backbone, width, size):
    model = fgblocks.build_model(f"{backbone}+avg", input_size=size).eval()
    with sketching(model) as sketches:
        model(torch.rand(2, 3, *size))
    assert sketches[0].shape == (2, width)


def test_evaluate_says_how_many_photos_the_model_has_seen(photos, tmp_path):
    fgblocks.fit(f"{TINY}+avg", photos, tmp_path / "model", **SMALL)
    assert str(photos) not in (tmp_path / "model/config.json").read_text()
    assert fgblocks.evaluate(tmp_path / "model", photos)["trained_on"] == 0
    mixed = shutil.copytree(photos / "test", tmp_path / "mixed")
    for number in range(2):
        shutil.copy(photos / f"train/red/{number}.jpg", mixed / f"red/renamed-{number}.jpg")
    output = run("evaluate", tmp_path / "model", "--data", mixed)
    assert "2 of the 14 photos repeat" in output
    assert "photos: 12" in output
    assert "trained_on: 2" in output


def test_one_photo_a_class_measures_nothing_and_takes_the_default(tmp_path):
    table = write_table(tmp_path, noise(5), label=range(5))
    output = run(
        "fit", "pixels", "--data", table, "--out", tmp_path / "m", "--json", tmp_path / "j"
    )
    assert "Nothing could be measured" in output
    assert "Top-1" not in output
    result = json.loads((tmp_path / "j").read_text())
    (record,) = result["ranking"]
    assert result["spec"] == record["spec"] == PLAIN
    assert [record[key] for key in ("top1", "interval", "held_out_loss")] == [None] * 3
    assert [one["label"] for one in fgblocks.predict(tmp_path / "m", table)] == list("01234")


@pytest.mark.parametrize("rare", [2, 5])
def test_one_common_class_is_not_lost_and_true_labels_are_not_suspect(tmp_path, rare):
    labels = np.array([0] * 300 + [1, 2] * rare + [0] * 100 + [1, 2] * 10)
    vectors = 0.6 * noise(3, seed=2)[labels] + 0.8 * noise(len(labels))
    split = splits(train=300 + 2 * rare, test=120)
    table = write_table(tmp_path, vectors, label=labels, split=split)
    plain, balanced = (fgblocks.fit("pixels+avg+unit", table, balance=b) for b in (False, True))
    assert plain.test["top1"] > 88
    assert not plain.mislabelled
    assert balanced.test["balanced_accuracy"] >= max(85, plain.test["balanced_accuracy"])


def test_a_pool_that_learns_from_the_labels_is_judged_without_them(tmp_path, register):
    class Memory(torch.nn.Module):
        """Gives the label of the nearest descriptor that it was calibrated on."""

        def __init__(self):
            super().__init__()
            self.rows, self.labels = torch.zeros(1, 48), torch.zeros(1).long()

        def forward(self, x, mask=None):
            return torch.eye(4)[self.labels[torch.cdist(x.mean(1), self.rows).argmin(1)]]

        def calibrate(self, data):
            self.rows, self.labels, _ = data.labelled(1000)

    @register("set", "vector")
    def memory(ctx):
        return Memory()

    table = write_table(tmp_path, noise(60), label=np.arange(60) % 4)
    searched = fgblocks.fit("pixels", table)
    (screened,) = [one for one in searched.details["screened"] if "memory" in one["spec"]]
    (alone,) = fgblocks.fit("pixels+memory", table).ranking
    assert max(screened["top1"], alone["top1"]) < 50
    assert alone["held_out_loss"] < 1.6, "and it is not sure of its guesses"


def test_a_number_spelt_in_two_ways_is_named(tmp_path):
    write_table(tmp_path, noise(5), label=["1", "2", "3", "1.0", "2"])
    with pytest.raises(ValueError, match=r"'1' and '1\.0'"):
        fgblocks.fit(PLAIN, tmp_path / "photos.csv")
    write_rows(tmp_path / "t.csv", [["path", "label"], ["000.png", "1"], ["001.png", "#DIV/0!"]])
    with pytest.raises(ValueError, match="line 3: the label '#DIV/0!'"):
        fgblocks.fit(PLAIN, tmp_path / "t.csv")


def test_a_label_for_an_empty_cell_is_refused_unless_the_model_has_that_class(tmp_path):
    table = write_table(tmp_path, noise(4), label=["EU", "NA", "EU", "NA"])
    model = fgblocks.build_model(PLAIN, class_names=["EU", "NA"])
    assert fgblocks.evaluate(model, table)["photos"] == 4
    with pytest.raises(ValueError, match="has the label 'NA'"):
        fgblocks.evaluate(fgblocks.build_model(PLAIN, class_names=["EU", "US"]), table)
    with pytest.raises(ValueError, match="has the label 'NA'"):
        fgblocks.fit(PLAIN, table)

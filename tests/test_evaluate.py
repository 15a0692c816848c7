"""`tffas evaluate` counts as `tffas report` does, and overwrites nothing of the user's."""

import pytest
from models import save
from PIL import Image

import tffas
from tffas.core.errors import UserError
from tffas.evaluation.scores import summarise
from tffas.serving.example import example_model, example_photo


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tffas.load(example_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Of four live files, one looks like an attack, one has no face, and one is too dark."""
    root = tmp_path_factory.mktemp("photos")
    save(example_photo(1), root / "door/live/ann/1.png")
    save(example_photo(2, live=False), root / "door/live/bob/1.png")
    save(example_photo(3) // 12, root / "desk/live/cy/1.png")
    save(example_photo(4, live=False), root / "desk/replay/cy/1.png")
    Image.new("RGB", (200, 200), "grey").save(root / "door/live/ann/2.png")
    return root


def test_report_counts_the_scores_of_evaluate_as_evaluate_did(model, photos, tmp_path):
    summary = model.evaluate(photos, tmp_path)
    assert (summary["bpcer"], summary["unscored"], len(summary["mistakes"])) == (75, 2, 3)
    again = summarise(tmp_path / "scores.csv", threshold=summary["threshold"])
    del again["notes"]
    assert again == {name: summary[name] for name in again}


@pytest.mark.parametrize("name", ["scores.csv", "evaluation.html"])
def test_only_its_own_earlier_output_is_replaced(model, photos, tmp_path, name):
    model.evaluate(photos / "desk", tmp_path)
    model.evaluate(photos / "door", tmp_path)
    assert "bob" in (tmp_path / name).read_text("utf-8")
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=name):
        model.evaluate(photos, tmp_path)
    assert (tmp_path / name).read_text() == "mine"

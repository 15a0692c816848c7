"""What the release promised: its guide still runs, and what it saved still opens.

The release's own code, taken from git's history, makes the files. So no weights are committed.
"""

import json
import shutil
import subprocess
import sys

import nbformat
import pandas as pd
import pytest
from project import CHECKOUT, Project

import tffas
from tffas.evaluation.report import write_report
from tffas.pipeline.evaluate import evaluate

RELEASE = "c72e063"
METHODS = ["tffas", "flip", "clip", "ensemble", "colour"]
SAVE = """
import json, sys
from pathlib import Path
import pandas as pd
import tffas
from footage import photo
from models import _run, save, spoof
from tffas.core.settings import Profile
from tffas.core.sheets import write_table
from tffas.data import depth, prepare, scan, simulate
from tffas.data.media import read_image
from tffas.data.portraits import orl_folder
from tffas.evaluation.results import evaluate
from tffas.pipeline import caption, grid
from tffas.text import backbone, paraphrase
from tffas.training.config import cells_table

root = Path.cwd()
assert Path(tffas.__file__).is_relative_to(root)
clip = backbone.write_tiny_clip(root / "clip")
for person in (1, 2, 3):
    portrait = read_image(orl_folder() / f"s{person}/1.pgm")
    save(simulate.simulate(portrait, "phone/live/0", person), root / f"photos/{person}.png")
for name in sys.argv[1:]:
    model = tffas.load(_run(name, clip, root) / "model")
    if name == "colour":
        model.export()
    model.predict(root / "photos").to_csv(f"{name}.csv")

colour = {"class": "tffas.methods.colour.Colour", "recipe": "compact", "steps": 20}
sections = {"scan": {"portraits": "orl", "people": 12, "photos": 1}, "caption": {"model": clip}}
with Path("params.yaml").open("a") as file:
    file.write(f"old: {json.dumps(sections | dict(train=dict(methods=dict(c=colour))))}")
profile = Profile("old", root)
for stage in (scan.scan, prepare.prepare, paraphrase.paraphrase, caption.caption, depth.depth):
    stage(profile)
runs, job = grid.Grid(profile), grid.Job("c", "to-webcam", 0)
folder = runs.train(job, keep_weights=False).relative_to(profile.outputs)
write_table(pd.DataFrame([job._asdict() | {"folder": folder}]), profile.outputs / "runs.csv")
write_table(cells_table(runs.cells), profile.outputs / "cells.csv")
evaluate(profile.outputs).to_csv("results.csv")
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The files of the release."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASE}: run `git fetch --unshallow`")
    root = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=root, check=True)
    return root


@pytest.fixture(scope="module")
def saved(release):
    """The release's folder, after it has saved a model of each method and a finished profile."""
    project = Project(release)
    project.environment["PYTHONPATH"] += f":{release / 'tests'}"
    project.run(sys.executable, "-c", SAVE, *METHODS)
    return release


@pytest.mark.parametrize(
    "page", ["ensemble", "explore", "new_method", "own_data", "settings", "tf_fas"]
)
def test_the_released_guide_page_runs_unchanged(page, release, tmp_path):
    cells = nbformat.read(release / f"nbs/guide/{page}.ipynb", 4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    shutil.copy(CHECKOUT / "params.yaml", tmp_path)
    project = Project(tmp_path)
    project.environment |= {"PYTHONPATH": str(CHECKOUT), "MPLBACKEND": "agg"}
    project.run(sys.executable, "-c", code)


@pytest.mark.parametrize("name", METHODS)
def test_a_released_model_scores_as_it_did(name, saved):
    folder = saved / f"serving-{name}/model"
    assert json.loads((folder / "model.json").read_text())["format_version"] == 1
    then, now = pd.read_csv(saved / f"{name}.csv"), tffas.load(folder).predict(saved / "photos")
    assert now.score.tolist() == pytest.approx(then.score.tolist(), abs=1e-4)
    judged = now.status != "low_quality"
    assert now.verdict[judged].tolist() == then.verdict.fillna("")[judged].tolist() != []


def test_released_runs_give_their_results_and_a_report(saved):
    outputs, then = saved / "outputs/old", pd.read_csv(saved / "results.csv", index_col=0)
    assert "to-webcam" in (outputs / "evaluation/results.csv").read_text()
    assert write_report(outputs).stat().st_size > 0
    then = then.loc[:, ~then.columns.str.endswith(("_low", "_high"))]  # intervals are wider now
    pd.testing.assert_frame_equal(evaluate(outputs)[then.columns], then, check_dtype=False)


def test_the_released_params_still_resolve(release):
    from tffas.core.settings import Profile
    from tffas.pipeline.grid import Grid
    from tffas.pipeline.plan import check_settings

    for name in ("demo", "own", "paper"):
        grid = Grid(Profile(name, release))
        check_settings(grid)
        assert grid.method("tffas")[0].__name__ == "TfFas"

"""The program `tffas`: its output, its exit status and what it imports."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from footage import frame_with, photo
from models import PROGRAM, heavy_imports, save
from models import folder as folder

import tffas
from tffas.commands.cli import main


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs `tffas` in the test's folder; gives how it exits (0, or its message) and its output."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tffas", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The example model as ONNX, with which a new process starts quickly."""
    from tffas.serving.example import example_model

    return tffas.load(example_model(tmp_path_factory.mktemp("exported"))).export().parent


def rows(output):
    return list(csv.DictReader(io.StringIO(output)))


def test_names_come_back_in_utf8_in_any_locale(exported, tmp_path):
    names = ["in/A.JPG", "in/José 测试/лицо.png", "in/b.Jpeg"]
    for name in names:
        save(photo(), tmp_path / name)
    western = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output, loaded = heavy_imports("predict", exported, "in", cwd=tmp_path, env=western)
    assert output.startswith("path,face,status,score,verdict,")
    assert [(row["path"], row["status"]) for row in rows(output)] == [(n, "ok") for n in names]
    assert loaded == set()


def test_names_stay_text_and_still_open(run, folder):
    for name in ["=1+1.jpg", "@a.jpg", 'a,"b"\n.jpg']:
        save(photo(), Path(name))
    paths = [row["path"] for row in rows(run("predict", folder, ".")[1])]
    assert paths == ["./=1+1.jpg", "./@a.jpg", 'a,"b"\n.jpg']


def test_bad_files_do_not_stop_the_rest(run, folder):
    whole = save(photo(), Path("f.jpg")).read_bytes()
    Path("half.jpg").write_bytes(whole[: len(whole) // 2])
    Path("empty.jpg").touch()
    Path("nothing").mkdir()
    code, output = run("predict", folder, "half.jpg", "empty.jpg", "gone.jpg", "nothing", "f.jpg")
    assert "could not read 4" in code
    assert [row["status"] for row in rows(output)] == ["error"] * 4 + ["ok"]
    assert len({row["message"] for row in rows(output)}) == 5


def test_no_face_is_no_failure(run, folder):
    code, output = run("predict", folder, save(frame_with(), Path("blank.png")))
    [row] = rows(output)
    assert (code, row["status"], row["score"], row["verdict"]) == (0, "no_face", "", "")


def test_a_score_on_the_threshold_is_live_in_predict_and_report(run, folder):
    file = save(photo(), Path("f.png"))
    score = rows(run("predict", folder, file)[1])[0]["score"]
    assert rows(run("predict", folder, file, "--threshold", score)[1])[0]["verdict"] == "live"
    Path("t.csv").write_text(f"label,score\n1,{score}\n0,{score}\n")
    _, output = run("report", "t.csv", "--threshold", score, "--live-label", "1", "--json")
    rates = json.loads(output)
    assert [rates[name] for name in ("bpcer", "far", "hter", "auc")] == [0, 100, 50, 50]


def test_undefined_rates_are_null_and_need_no_torch(tmp_path):
    (tmp_path / "t.csv").write_text("label,score\nlive,0.9\nlive,0.2\n")
    output, loaded = heavy_imports("report", tmp_path / "t.csv", "--threshold", 0.5, "--json")
    rates = json.loads(output)
    assert [rates[name] for name in ("auc", "eer", "hter", "bpcer")] == [None, None, None, 50]
    assert "torch" not in loaded


def test_help_loads_nothing_heavy():
    output, loaded = heavy_imports("--help")
    assert "calibrate" in output and loaded == set()


def test_check_prints_json_and_fails_if_a_file_is_missing(run):
    Path("a.jpg").touch()
    Path("labels.csv").write_text("path,label\na.jpg,live\nb.jpg,print\n")
    code, output = run("check", "labels.csv", "--json")
    assert "b.jpg" in code
    assert (json.loads(output)["found"], json.loads(output)["expected"]) == (1, 2)
    Path("b.jpg").touch()
    assert run("check", "labels.csv")[0] == 0


def test_train_calibrate_and_predict(run, tiny_backbone):
    for person in (1, 3, 4, 5):  # the second's photo is too grey for a verdict
        save(photo(person), Path("live", f"{person}.png"))
    values = {"backbone": tiny_backbone, "blocks": 1, "steps": 2, "decoupler": "none"}
    changes = [f"--set={key}={value}" for key, value in values.items()]
    assert run("train", "live", "--out", "m", *changes) == (0, "")
    assert {row["status"] for row in rows(run("predict", "m", "live")[1])} == {"uncalibrated"}
    assert run("calibrate", "m", "live", "--bpcer", 20) == (0, "")
    assert {row["verdict"] for row in rows(run("predict", "m", "live")[1])} == {"live"}
    again = tffas.train("live", "again", **values)
    assert again.card.recipe == tffas.load("m").card.recipe
    assert again.card.recipe["steps"] == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict nowhere a.jpg", "is not a model"),
        ("predict model a.jpg --frames 0", "frames must be"),
        ("predict model a.jpg --annotate model/model.json", "exists"),
        ("calibrate model nowhere", "does not exist"),
        ("calibrate model . --bpcer nan", "percentage"),
        ("export model --check nowhere", "does not exist"),
        ("train nowhere --out m --set stepz=1", "did you mean 'steps'"),
        ("report nowhere.csv", "nowhere.csv"),
        ("check nowhere", "does not exist"),
    ],
)
def test_a_mistake_gets_one_line_and_no_output(run, folder, line, message):
    code, output = run(*line.split())
    assert message in code and "\n" not in code and output == ""


@pytest.mark.parametrize("ending", ["closed pipe", "interrupt"])
def test_an_early_end_is_quiet(exported, tmp_path, ending):
    save(photo(), tmp_path / "f.jpg")
    command = [*PROGRAM, "predict", exported, *["f.jpg"] * 5000]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
        assert process.stdout.readline().startswith("path,")
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        errors = process.stderr.read()
    assert process.returncode != 0
    assert "Traceback" not in errors and "rror" not in errors

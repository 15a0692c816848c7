"""Settings as Windows saves them, input past the limits, a full disk and missing models."""

import os
import resource
import struct
import subprocess
import zlib
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from footage import photo, write_clip
from models import PROGRAM, save
from models import folder as folder
from test_report import cells_of, make_study

from tffas.commands.export import export
from tffas.commands.train import train
from tffas.core.errors import UserError, plain_errors
from tffas.core.settings import Profile
from tffas.core.sheets import MAX_SHEET_MB, write_table
from tffas.data.video import MAX_FRAMES
from tffas.datasets.table import read_csv
from tffas.evaluation.report import write_report
from tffas.evaluation.scores import read_scores
from tffas.methods.tffas import TfFas
from tffas.pipeline import stage
from tffas.pipeline.evaluate import evaluate
from tffas.serving.example import example_model
from tffas.training.card import Card
from tffas.training.config import TrainSettings

PARAMS = "profile: demo\ndemo:\n  train:\n    methods: {a: {learning_rate: 1e-6}}\n"


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


# ---- Settings and tables


@pytest.mark.parametrize(
    "data", [PARAMS.encode("utf-8-sig"), PARAMS.replace("\n", "\r\n").encode()]
)
def test_params_from_windows_read_like_the_clean_file(tmp_path, data):
    (tmp_path / "params.yaml").write_bytes(data)
    settings = Profile("demo", tmp_path).section("train", TrainSettings)
    assert settings.entry("a") == {"learning_rate": 1e-6}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PARAMS.encode("utf-16"), "not UTF-8"),
        ((PARAMS + "# café").encode("cp1252"), "not UTF-8"),
        (PARAMS.replace("  train", "\ttrain").encode(), "line 3: found a tab"),
        ((PARAMS + "profile: own").encode(), 'line 5: found duplicate key "profile"'),
        (PARAMS.replace("profile", "Profile").encode(), "needs a line such as `profile: demo`"),
        (PARAMS.replace(": demo", ": Demo").encode(), "no profile 'Demo'; it has demo"),
        (PARAMS.replace("train", "Train").encode(), "unknown section 'Train'"),
        (b"", "holds no settings"),
    ],
)
def test_a_mistake_in_params_is_named_before_dvc_starts(tmp_path, monkeypatch, data, message):
    (tmp_path / "params.yaml").write_bytes(data)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        stage.main("params")


def test_a_change_to_a_block_keeps_its_other_keys():
    methods = {"a": {"augment": {"hue": 0.1}}, "b": {"like": "a", "augment": {"contrast": 0.3}}}
    recipe = TfFas.recipes["compact"]
    changed = recipe.overridden(TrainSettings(methods=methods).entry("b"), "b")
    assert changed.augment == recipe.augment.changed(hue=0.1, contrast=0.3)


def test_a_workbook_is_sent_back_for_its_csv(tmp_path):
    with pytest.raises(UserError, match="save its sheet as CSV"):
        read_scores(tmp_path / "Scores.XLSX")


def test_letters_in_another_unicode_form_are_the_same_letters(tmp_path):
    table = tmp_path / "table.csv"
    rows = "path,label,subject,score\na.jpg,ｌｉｖｅ,Jos\xe9,０．９\nb.jpg,print,Jose\u0301,0.1\n"
    table.write_text(rows, encoding="utf-8")
    assert len({entry.subject for entry in read_csv(table, "own", []).entries}) == 1
    assert read_scores(table)[0].to_dict("list") == {
        "label": ["live", "print"],
        "score": [0.9, 0.1],
        "subject": ["Jos\xe9"] * 2,
    }


@pytest.mark.parametrize(
    ("out", "message"),
    [(".", "not the current one"), ("..", "not a tffas model"), ("../a.txt/m", "cannot make")],
)
def test_a_bad_place_for_the_model_is_refused_before_training(tmp_path, monkeypatch, out, message):
    (tmp_path / "a.txt").touch()
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(UserError, match=message):
        train(Path("never read"), Path(out))


def test_whoever_may_read_a_models_card_may_read_its_weights(folder):
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


# ---- Limits

MEMORY = 1500 * 10**6  # of address space, most of which the libraries take


def refusal(*words):
    """What `tffas` prints as it fails under the cap on memory."""
    done = subprocess.run(
        [*PROGRAM, *map(str, words)],
        capture_output=True,
        text=True,
        timeout=120,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY)),
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


def test_a_huge_table_is_refused_under_a_memory_cap(tmp_path):
    with (tmp_path / "scores.csv").open("wb") as file:
        file.write(b"label,score\n")
        file.truncate(4 * MEMORY)  # a hole, which takes no disk
    assert f"limit of {MAX_SHEET_MB} MB" in refusal("report", tmp_path / "scores.csv")


@pytest.mark.long
def test_a_huge_image_and_a_long_video_are_refused_under_a_memory_cap(folder, tmp_path):
    png = bytearray(save(photo(), tmp_path / "huge.png").read_bytes())
    png[16:24] = struct.pack(">II", 30_000, 30_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "huge.png").write_bytes(png)
    one_frame = write_clip(tmp_path / "frame.mp4", [np.zeros((16, 16, 3), np.uint8)])
    with av.open(one_frame) as source, av.open(tmp_path / "long.mp4", "w") as long:
        stream = long.add_stream_from_template(source.streams.video[0])
        frame = bytes(next(source.demux()))
        for number in range(MAX_FRAMES + 10):
            packet = av.Packet(frame)
            packet.stream, packet.pts, packet.dts = stream, 512 * number, 512 * number
            long.mux(packet)
    export(folder)
    printed = refusal("predict", folder, tmp_path / "huge.png", tmp_path / "long.mp4")
    assert "900000000 pixels" in printed and f"longer than {MAX_FRAMES:,} frames" in printed


# ---- A full disk


@contextmanager
def room_for(size):
    """No file can grow past `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_leaves_the_last_model_card_and_table(folder, tmp_path, monkeypatch):
    table, card = tmp_path / "results.csv", Card.read(folder)
    write_table(pd.DataFrame({"hter": [1.0]}), table)
    before = contents(tmp_path)

    def stops(write, name):
        with pytest.raises(SystemExit, match=f"{name}: .*too large"), plain_errors(), room_for(50):
            write()
        assert contents(tmp_path) == before

    stops(lambda: write_table(pd.DataFrame({"hter": range(1000)}), table), "results.csv")
    stops(lambda: card.changed(threshold=0.1).write(folder), "model.json")
    monkeypatch.setattr(Card, "write", lambda *_: None)  # so that the weights meet the limit
    stops(lambda: example_model(folder), "model")


def test_a_full_disk_leaves_the_last_report(tmp_path):
    evaluate(make_study(tmp_path, cells_of("3", ["baseline"], ["C-I"]), simulated=True, seeds=1))
    (tmp_path / "report").mkdir()
    (tmp_path / "report/report.html").write_text("the last report")
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=r"report: .*too large"), plain_errors(), room_for(5000):
        write_report(tmp_path)
    assert contents(tmp_path) == before


# ---- Offline, with nothing cached


@pytest.mark.parametrize(
    ("module", "call", "cure"),
    [
        ("text.backbone", "clip_shape('ViT-B-32-quickgelu')", "give that folder as `backbone`"),
        (
            "data.face_models",
            "import tffas.data.face_models as m; m._ASSETS = 'file:///none'; model_file(MESH)",
            "TFFAS_FACE_MODELS",
        ),
        pytest.param(
            "networks.experts",
            "resnet('resnet18.a1_in1k', 2, pretrained=True)",
            "models--timm--resnet18.a1_in1k",
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_missing_model_says_where_a_copy_goes(tmp_path, module, call, cure):
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("HF", "TFFAS"))}
    offline = {"HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    empty = {"HF_HOME": str(tmp_path), "TFFAS_CACHE": str(tmp_path)}
    code = f"from tffas.core.errors import plain_errors\nfrom tffas.{module} import *\n"
    done = subprocess.run(
        [PROGRAM[0], "-c", f"{code}with plain_errors(): {call}"],
        env=kept | offline | empty,
        capture_output=True,
        text=True,
    )
    last = done.stderr.splitlines()[-1]
    assert last.startswith("error: ") and cure in last and "Traceback" not in done.stderr

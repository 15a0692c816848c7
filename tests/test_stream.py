"""One frame, a stream of frames, and what an engineer builds on them."""

import csv
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from footage import frame_with, photo, portrait, sitter, write_clip
from models import folder as folder
from models import heavy_imports, save, spoof
from PIL import Image

import tffas
from tffas.core.errors import UserError
from tffas.data import face_models
from tffas.serving.example import example_photo
from tffas.serving.stream import stream

F = photo()


@pytest.fixture
def model(folder):
    return tffas.load(folder)


def test_every_form_of_a_frame_gives_one_result(model, tmp_path):
    path = save(F, tmp_path / "f.png")
    with path.open("rb") as file:
        forms = [
            path,
            str(path),
            path.read_bytes(),
            bytearray(path.read_bytes()),
            file,
            Image.open(path),
        ]
        results = [model.predict_one(form) for form in forms]
        table = model.predict([*forms, F[..., ::-1]], channels="bgr")
    results += [model.predict_one(F, "rgb"), model.predict_one(F[..., ::-1], channels="bgr")]
    assert len(set(results)) == 1 and results[0].verdict == "live"
    assert table.score.tolist() == pytest.approx([results[0].score] * 7)
    assert json.loads(json.dumps(results[0]._asdict(), allow_nan=False))["box"] == list(
        results[0].box
    )


def test_bad_data_is_a_result_and_a_bad_call_is_an_error(model):
    assert [model.predict_one(data).status for data in (b"", b"text", "absent.jpg")] == [
        "error"
    ] * 3
    for options, message in [
        ({}, "needs channels"),
        ({"channels": "rgb", "box": (9, 9, 5, 20)}, "a box is"),
    ]:
        with pytest.raises(UserError, match=message):
            model.predict_one(F, **options)


def test_many_threads_get_their_own_results(model):
    frames = [example_photo(person, live=person % 2) for person in range(1, 13)] * 4
    ask = partial(model.predict_one, channels="rgb")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, frames)) == list(map(ask, frames))


def verdicts(model, frames, fps=30):
    return [[(r.face, r.verdict) for r in results] for results in model.stream(frames, "rgb", fps)]


@pytest.mark.parametrize("fps", [10, 30])
def test_a_swap_that_no_glimpse_shows_is_followed_within_half_a_second(model, fps):
    for swap in range(5, 20, 2):
        shown = []

        def frames(shown=shown):
            for number in range(40):
                shown.append(number)
                yield F

        def score(crops, shown=shown, swap=swap):
            return np.array([0.9 if shown[-1] < swap else 0.1])

        said = [one.verdict for [one] in stream(model.card, score, frames(), "rgb", fps)]
        first = said.index("attack")
        assert swap <= first < swap + fps / 2 and set(said[first:]) == {"attack"}


def test_one_odd_score_does_not_flip_the_verdict(model):
    scores = iter([0.9, 0.9, 0.1, *[0.9] * 99])
    results = stream(model.card, lambda _: np.array([next(scores)]), [F] * 70, "rgb", 30)
    assert {one.verdict for [one] in results} == {"live"}


@pytest.mark.parametrize("person", range(2, 12))
def test_live_is_never_carried_over_to_another_face(model, person):
    scores = iter([0.9, *[0.1] * 9])
    frames = [F, F, photo(person), photo(person)]
    results = stream(model.card, lambda _: np.array([next(scores)]), frames, "rgb", 30)
    assert [(one.face, one.verdict) for [one] in results] == [(0, "live")] * 2 + [(1, "attack")] * 2


def test_faces_come_move_and_go(model):
    attack = (spoof(portrait(2, scale=1.5)), 320, 60)
    frames = [
        frame_with((portrait(1), 10 + 2 * n, 40), *[attack] * (5 <= n < 30)) for n in range(35)
    ]
    said = verdicts(model, [*frames, frame_with(), F])
    assert said[0] == said[34] == [(0, "live")] and said[20] == [(0, "live"), (1, "attack")]
    assert said[35:] == [[], [(2, "live")]]


def test_watch_and_evaluate_run_without_torch(model, tmp_path):
    model.export()
    (model.folder / "model.safetensors").unlink()
    clip = write_clip(tmp_path / "a.mp4", [F] * 5 + [frame_with()] + [spoof(F)] * 5)
    output, loaded = heavy_imports("watch", model.folder, clip)
    rows = list(csv.DictReader(io.StringIO(output)))
    assert [row["verdict"] for row in rows] == ["live"] * 5 + [""] + ["attack"] * 5 and not loaded
    for person in range(1, 7):
        for camera, label in [("door", "live"), ("desk", "print"), ("door", "replay")]:
            shown = "live" if label == "live" or (person, label) == (1, "print") else "replay"
            save(
                sitter(person + 9 * len(label) % 30, shown),
                tmp_path / f"data/{camera}/{label}/<b>{person}.png",
            )
    words = "evaluate", model.folder, tmp_path / "data", "--json", "--out", tmp_path / "page"
    output, loaded = heavy_imports(*words)
    summary = json.loads(output)
    assert loaded == {"pandas"} and summary["mistakes"] == [
        str(tmp_path / "data/desk/print/<b>1.png")
    ]
    assert (summary["apcer"], summary["bpcer"]) == (pytest.approx(100 / 6), 0)
    assert summary["domains"]["door"]["hter"] == 0 < summary["labels"]["live"]["interval"][1]
    page = (tmp_path / "page/evaluation.html").read_text()
    assert "&lt;b&gt;1.png" in page and "<b>" not in page and page.count("data:image") == 2


def test_evaluate_says_what_the_model_has_seen_and_rejects_what_has_no_face(model, tmp_path):
    for person in range(1, 21):
        save(example_photo(person), tmp_path / f"live/{person}.png")
    model.calibrate(tmp_path / "live")
    save(frame_with(), tmp_path / "live/nobody.png")
    summary = model.evaluate(tmp_path / "live")
    assert "calibrated on 20 of these" in summary["notes"][0]
    assert summary["bpcer"] == pytest.approx(100 / 21) and summary["mistakes"][0].endswith(
        "nobody.png"
    )


def test_an_apcer_needs_enough_of_each_kind_and_holds_for_the_worst(model, tmp_path):
    for person in range(1, 20):
        save(example_photo(person), tmp_path / f"data/live/{person}.png")
        save(example_photo(person, live=False), tmp_path / f"data/replay/{person}.png")
        save(example_photo(person)[..., [1, 0, 2]], tmp_path / f"data/print/{person}.png")
    with pytest.raises(UserError, match="at least 99 different samples of print"):
        model.calibrate(tmp_path / "data", apcer=1)
    card = model.calibrate(tmp_path / "data", apcer=10, out=tmp_path / "copy")
    assert card.error_rates["calibration"]["apcer"] == pytest.approx(100 / 19)
    assert tffas.load(tmp_path / "model").card.threshold == 0.6


@pytest.mark.parametrize("damaged", [False, True])
def test_the_face_models_outlive_their_wheel(tmp_path, monkeypatch, damaged):
    for name in (face_models.DETECTOR, face_models.MESH):
        file = face_models.model_file(name)
        (tmp_path / file.name).write_bytes(file.read_bytes()[damaged:])
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(face_models, "_ASSETS", f"http://127.0.0.1:{server.server_port}")
    for name, value in {
        "TFFAS_CACHE": tmp_path / "cache",
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": tmp_path,
        "no_proxy": "*",
    }.items():
        monkeypatch.setenv(name, str(value))
    with server:
        try:
            if damaged:
                with pytest.raises(UserError, match="cannot download"):
                    face_models.require_face_models()
            else:
                face_models.require_face_models()
        finally:
            server.shutdown()
    assert len(list(tmp_path.glob("cache/*/*.tflite"))) == (0 if damaged else 2)

"""`predict_one`, `predict`, `stream`, `calibrate` and `evaluate` judge the same files alike.

The files are real, lossless clips. A frame's first pixel says what the stand-ins for the
detector, the measure of quality and the network are to find in it.
"""

import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from footage import write_clip
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from models import folder as folder
from models import save

import tffas
from tffas.data.faces import Face
from tffas.data.quality import Quality

GROUND = np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)
FACE = Face(np.random.default_rng(0).uniform(12, 36, (468, 3)), (12, 12, 36, 36), presence=20)
SHARP, BLURRED, NOBODY = 0, 1, 2


def frame(level, state, serial):
    pixels = GROUND.copy()
    pixels[0, 0] = level, state, serial
    return pixels


@pytest.fixture
def model(folder, monkeypatch):
    def find_faces(image, *_, **__):
        return [] if image[0, 0, 1] == NOBODY else [FACE]

    def measure(image, _):
        return Quality(sharpness=0.01 if image[0, 0, 1] == BLURRED else 1)

    def open_scorer(*_):
        return lambda crops: np.array([crop[0, 0, 0] / 255 for crop in crops])

    for module in ("data.frames", "serving.tracks", "serving.predict", "serving.stream"):
        monkeypatch.setattr(f"tffas.{module}.find_faces", find_faces)
    for module in ("model", "calibrate"):
        monkeypatch.setattr(f"tffas.commands.{module}.open_scorer", open_scorer)
    monkeypatch.setattr("tffas.serving.stream.largest_faces", find_faces)
    monkeypatch.setattr("tffas.serving.tracks.measure", measure)
    monkeypatch.setattr("tffas.training.card.crop", lambda image, *_: image)
    return lambda: tffas.load(folder)


def clips(lowest, highest):
    """Photos, and clips of up to eight frames. A frame is a score in 255ths, and a state."""
    level = st.integers(lowest, highest)
    shown = st.tuples(level, st.sampled_from([SHARP] * 7 + [BLURRED]))
    nobody = st.just([(0, NOBODY)])
    seen = st.lists(shown, min_size=1, max_size=8)
    return st.tuples(st.lists(seen, min_size=9, max_size=12), st.lists(nobody, max_size=1)).map(
        lambda parts: parts[0] + parts[1]
    )


def is_let_in(clip, threshold, limits):
    """The rule as the guide states it."""
    usable = [
        level / 255
        for level, state in clip
        if state == SHARP or (state == BLURRED and limits.sharpness <= 0.01)
    ]
    return 8 * len(usable) >= 7 * len(clip) and all(score >= threshold for score in usable)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
@given(clips(100, 255), clips(0, 150), st.sampled_from([{"bpcer": 30}, {"apcer": 20}, {}]))
def test_the_five_callers_agree_and_calibrate_keeps_its_promise(model, lives, attacks, goal):
    with tempfile.TemporaryDirectory() as scratch:
        data, files = Path(scratch, "data"), {}
        labelled = [("live", clip) for clip in lives] + [("replay", clip) for clip in attacks]
        for serial, (label, clip) in enumerate(labelled):
            frames = [frame(*each, serial) for each in clip]
            path = save(frames[0], data / label / f"{serial}.png")
            if len(frames) > 1:
                path = path.rename(path.with_suffix(".mkv"))
                write_clip(path, frames, "ffv1", pixel_format="bgr0")
            files[str(path)] = label, clip, frames

        judge = model()
        card = judge.calibrate(data, out=Path(scratch, "calibrated"), **goal)
        table, summary = judge.predict(data).set_index("path"), judge.evaluate(data)
        errors = {"live": [], "replay": []}
        for path, (label, clip, frames) in files.items():
            result, row = judge.predict_one(path), table.loc[path]
            assert bool(result) == is_let_in(clip, card.threshold, card.quality)
            assert (row.status, row.verdict) == (result.status, result.verdict)
            if result.status == "ok":
                assert (result.verdict == "live") == (result.score >= card.threshold)
                assert row.score == result.score
            *_, last = judge.stream(frames, "rgb", fps=1)  # so slow that every frame is scored
            withheld = result and len(frames) < 3
            expected = [] if result.score is None else ["" if withheld else result.verdict]
            assert [one.verdict for one in last] == expected
            assert all(one.score == result.score for one in last)
            errors[label].append(bool(result) != (label == "live"))
            assert (path in summary["mistakes"]) == errors[label][-1]

    counted = {"bpcer": 100 * np.mean(errors["live"]), "apcer": 100 * np.mean(errors["replay"])}
    for name, rate in counted.items():
        assert card.error_rates["calibration"][name] == summary[name] == pytest.approx(rate)
    for name, asked in goal.items():
        promised = float(re.search(r"([\d.]+)%", card.threshold_from)[1])
        assert counted[name] <= promised + 0.05
        unjudged = np.mean([not is_let_in(clip, 0, card.quality) for clip in lives])
        assert promised == asked or promised == pytest.approx(100 * unjudged, abs=0.05)

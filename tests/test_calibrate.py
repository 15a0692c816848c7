"""Thresholds from few samples, and what is claimed for them."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import folder as folder
from models import save, spoof
from scipy.stats import binom

import tffas
from tffas.commands.calibrate import live_threshold
from tffas.core.errors import UserError
from tffas.core.fingerprint import file_fingerprint
from tffas.evaluation.intervals import upper_bound
from tffas.serving.example import example_photo
from tffas.training.card import Card, file_marks


def photos(place, count=20, live=True):
    for person in range(1, count + 1):
        pixels = example_photo(person)
        save(pixels if live else spoof(pixels), place / f"{person}.jpg")
    return place


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=20, max_size=60), st.integers(5, 50))
def test_leaving_each_score_out_rejects_no_more_than_the_bpcer(scores, bpcer):
    rejected = [
        score < live_threshold(np.delete(scores, place), bpcer)
        for place, score in enumerate(scores)
    ]
    assert 100 * sum(rejected) <= bpcer * len(scores)


@pytest.mark.parametrize(("errors", "trials"), [(0, 20), (3, 50), (9, 10)])
def test_at_the_bound_so_few_errors_have_a_chance_of_5_percent(errors, trials):
    assert binom.cdf(errors, trials, upper_bound(errors, trials) / 100) == pytest.approx(0.05)


def test_live_photos_set_the_threshold_and_no_score(folder, tmp_path, capsys):
    model, live = tffas.load(folder), photos(tmp_path / "live")
    before = model.predict(live)
    card = model.calibrate(live)
    after = tffas.load(folder).predict(live)
    assert set(before.threshold) == {0.6}
    assert set(after.threshold) == {card.threshold} == {before.score.min()}
    assert after.score.equals(before.score)
    assert set(after.verdict) == {"live"}  # also the photo that lies on the threshold
    assert "BPCER of 5%" in card.threshold_from
    assert "APCER is unmeasured" in capsys.readouterr().err
    assert Card.read(folder).error_rates["calibration"]["apcer"] is None


def test_too_few_stop_and_copies_do_not_count(folder, tmp_path):
    live, card = photos(tmp_path / "live", 10), Card.read(folder)
    shutil.copytree(live, tmp_path / "copies")
    (tmp_path / "copies").rename(live / "copies")
    with pytest.raises(UserError, match=r"at least 19 .* there are 10"):
        tffas.load(folder).calibrate(live)
    assert Card.read(folder) == card


def test_labelled_photos_give_equal_errors_or_a_chosen_bpcer(folder, tmp_path, capsys):
    model, data = tffas.load(folder), tmp_path / "data"
    live, attacks = photos(data / "real", 9), photos(data / "screen", 6, live=False)
    (attacks / "empty.jpg").touch()
    lives, highest = sorted(model.predict(live).score), model.predict(attacks).score.max()
    assert model.calibrate(data).threshold == pytest.approx((lives[0] + highest) / 2)
    assert "Left out 1 of 16 files" in capsys.readouterr().err
    card = model.calibrate(data, bpcer=30)
    assert card.threshold == lives[2]
    assert card.error_rates["calibration"]["bpcer"] == pytest.approx(100 * 2 / 9)
    assert card.error_rates["calibration"]["apcer_replay"] == 0


def test_a_plain_folder_is_live_only_if_that_is_said(folder, tmp_path):
    model, plain = tffas.load(folder), photos(tmp_path / "photos", 4)
    with pytest.raises(UserError, match="give --bpcer"):
        model.calibrate(plain)
    assert model.calibrate(plain, bpcer=20).threshold == model.predict(plain).score.min()
    (plain / "1.jpg").rename(plain / "fake_1.jpg")
    with pytest.raises(UserError, match="may be an attack"):
        model.calibrate(plain, bpcer=20)


def test_an_attack_that_training_left_out_does_not_displace_the_training_photos(folder, tmp_path):
    data = tmp_path / "data"
    photos(data / "live", 5), photos(data / "replay", 5, live=False)
    trained = file_marks(map(file_fingerprint, data.rglob("*.jpg")))
    Card.read(folder).changed(files={"trained": trained}).write(folder)
    without = tffas.load(folder).calibrate(data, out=tmp_path / "copy")
    save(np.hstack([example_photo(7), example_photo(8, live=False)]), data / "replay/two.jpg")
    assert tffas.load(folder).calibrate(data) == without
    assert without.threshold_from.endswith("that it was trained on")


def test_attacks_alone_stop(folder, tmp_path):
    photos(tmp_path / "data" / "print", 5, live=False)
    with pytest.raises(UserError, match="0 live and 5 attack"):
        tffas.load(folder).calibrate(tmp_path / "data")

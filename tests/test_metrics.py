"""Metrics against slow, plain calculations, and the score tables that people bring."""

import json
from fractions import Fraction
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from tffas.core.errors import UserError
from tffas.evaluation.intervals import interval
from tffas.evaluation.metrics import auc, eer, eer_threshold, equal_errors, rates_at, tpr_at_fpr
from tffas.evaluation.scores import summarise, summary_text

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
some_scores = st.lists(st.integers(0, 8).map(lambda n: n / 8) | st.floats(0, 1), min_size=1)

LABELS = ["live"] * 4 + ["print"] * 2 + ["replay"] * 2
SCORES = [0.9, 0.8, 0.7, 0.4, 0.6, 0.3, 0.2, 0.1]


def table(labels=LABELS, scores=SCORES):
    rows = zip(labels, scores, strict=True)
    return "label,score\n" + "".join(f"{label},{score}\n" for label, score in rows)


@pytest.fixture
def report(tmp_path):
    def summary_of(text, threshold=0.5, **options):
        (tmp_path / "scores.csv").write_text(text, encoding="utf-8")
        return summarise(tmp_path / "scores.csv", threshold=threshold, **options)

    return summary_of


def joined(lives, attacks):
    return np.arange(len(lives + attacks)) < len(lives), np.array(lives + attacks)


def errors_at(lives, attacks, threshold):
    far = Fraction(sum(score >= threshold for score in attacks), len(attacks))
    return far, Fraction(sum(score < threshold for score in lives), len(lives))


@seeded
@given(some_scores, some_scores)
def test_rates_equal_those_of_trying_every_threshold(lives, attacks):
    live, scores = joined(lives, attacks)
    points = [errors_at(lives, attacks, threshold) for threshold in [*lives, *attacks, 2]]
    far, frr = min(points, key=lambda point: (abs(point[0] - point[1]), sum(point)))
    assert eer(live, scores) == pytest.approx(float(50 * (far + frr)))
    at_threshold = rates_at(np.where(live, "live", "print"), scores, eer_threshold(live, scores))
    assert at_threshold["hter"] == pytest.approx(eer(live, scores))
    lowest = min(frr for far, frr in points if far <= Fraction(1, 5))
    assert tpr_at_fpr(live, scores, 20) == pytest.approx(float(100 * (1 - lowest)))
    wins = [(one > other) + (one == other) / 2 for one in lives for other in attacks]
    assert auc(live, scores) == pytest.approx(100 * np.mean(wins))


@seeded
@given(some_scores, some_scores, st.integers(0, 99))
def test_counts_act_like_repeated_samples(lives, attacks, seed):
    live, scores = joined(lives, attacks)
    counts = np.random.default_rng(seed).integers(0, 3, (4, len(live)))
    repeated = [eer(live.repeat(row), scores.repeat(row)) for row in counts]
    np.testing.assert_allclose(equal_errors(live, scores, counts)[0], repeated)


def test_the_threshold_parts_neighbouring_floats():
    assert eer_threshold([False, True], [0.5, np.nextafter(0.5, 1)]) > 0.5


def test_eer_and_interval_of_two_gaussians_follow_theory():
    live = np.arange(2000) % 2 == 0
    scores = np.random.default_rng(0).normal(np.where(live, 1, -1))
    labels = np.where(live, "live", "print")
    samples = pd.DataFrame({"subject": range(2000), "label": labels, "score": scores})
    rate = norm.cdf(-1)
    for low, high in [interval(samples), interval(samples, threshold=0)]:
        assert low < 100 * rate < high
        assert high - low == pytest.approx(392 * (rate * (1 - rate) / 2000) ** 0.5, rel=0.2)
    assert np.isnan(interval(samples.assign(subject="one person"))).all()


def test_the_rates_of_a_small_table(report):
    expected = dict.fromkeys(["eer", "far", "bpcer", "hter"], 25)
    expected |= {"auc": 93.75, "apcer": 50, "acer": 37.5, "tpr_at_fpr_1": 75, "threshold": 0.5}
    summary = json.loads(json.dumps(report(table())))
    assert {name: summary[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    [
        table().replace(",", ";").replace(".", ","),
        "\ufeff" + table(),
        table().replace("label,score", " Label ,SCORE"),
        table(scores=[f"{score:.0%}" for score in SCORES]),
    ],
)
def test_separators_marks_and_headers(report, text):
    assert report(text) == report(table())


def test_synonyms_and_an_unknown_label(report):
    labels = ["Live", "REAL", "genuine", "bona fide", "spoof", "Fake", "attack", "attack"]
    summary = report(table(labels))
    assert (summary["auc"], summary["hter"]) == (93.75, 25)
    for live_label in [None, "live"]:
        with pytest.raises(UserError, match="line 9: unknown label 'maybe'"):
            report(table([*labels[:-1], "maybe"]), live_label=live_label)


def test_numbers_as_labels_are_never_guessed(report, capsys):
    text = table([1] * 4 + [0] * 4)
    with pytest.raises(UserError, match="--live-label"):
        report(text)
    assert report(text, live_label="1")["auc"] == 93.75
    assert not capsys.readouterr().err
    assert report(text, live_label="0")["auc"] == 6.25
    assert "warning" in capsys.readouterr().err


def test_several_numbered_attacks_stay_separate_classes(report):
    assert report(table([0, 0, 0, 0, 1, 1, 2, 2]), live_label="0")["apcer"] == 50


def test_a_title_above_the_header(report):
    assert report("Scores of the door camera\n\n" + table()) == report(table())


def test_live_rows_alone_leave_rates_undefined(report):
    summary = report(table(LABELS[:4], SCORES[:4]))
    assert [summary[name] for name in ["auc", "eer", "hter", "apcer"]] == [None] * 4
    assert summary["bpcer"] == 25
    assert summary_text(summary).splitlines()[1].split() == ["EER", "undefined"]


def test_equal_scores_in_any_order(report):
    for labels in set(permutations(["live", "live", "print", "replay"])):
        summary = report(table(labels * 2, [0.5] * 8))
        assert [summary[name] for name in ["auc", "eer", "hter", "bpcer"]] == [50, 50, 50, 0]


@pytest.mark.parametrize("score", ["NaN", "inf", "-inf", "high", '"1,234"', "0,9"])
def test_a_score_that_is_no_number_stops(report, score):
    with pytest.raises(UserError, match="line 9"):
        report(table(scores=[*SCORES[:-1], score]))


@pytest.mark.parametrize("row", ["no_face,", "live,,no_face"])
def test_a_row_without_a_score_is_counted(report, row):
    text = table().replace("score", "score,status") + row
    assert report(text) == report(table()) | {"unscored": 1}


def test_the_threshold_comes_from_the_dev_table_alone(report, tmp_path):
    dev = tmp_path / "dev.csv"
    dev.write_text(table(["live", "print"], [0.95, 0.75]))
    summary = report(table(), threshold=None, dev=dev)
    assert (summary["threshold"], summary["bpcer"]) == pytest.approx((0.85, 75))
    assert "hter" not in report(table(), threshold=None)
    with pytest.raises(UserError, match="not both"):
        report(table(), dev=dev)
    dev.write_text(table(["live"], [0.9]))
    with pytest.raises(UserError, match="needs both live and attack"):
        report(table(), threshold=None, dev=dev)

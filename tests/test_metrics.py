"""Metrics against slow, plain calculations, and the score tables that people bring."""

import json
from fractions import Fraction
from itertools import permutations
from unittest.mock import ANY

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm, ttest_rel

from tffas.core.errors import UserError
from tffas.evaluation.intervals import interval, share_interval
from tffas.evaluation.metrics import auc, eer, eer_threshold, rates_at, tpr_at_fpr
from tffas.evaluation.paired import difference, drawn_errors
from tffas.evaluation.rates import summary_text
from tffas.evaluation.scores import summarise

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


@settings(seeded, max_examples=25)
@given(some_scores, some_scores, st.integers(1, 12))
def test_intervals_have_width_and_the_hter_keeps_within_its_shares(lives, attacks, people):
    live, scores = joined(lives, attacks)
    samples = pd.DataFrame({"label": np.where(live, "live", "print"), "score": scores})
    samples["subject"] = samples.index % people
    hter = rates_at(samples.label, scores, 0.5)["hter"]
    for rate, threshold in [(hter, 0.5), (eer(live, scores), None)]:
        low, high = interval(samples, threshold)
        assert 0 <= low <= rate + 1e-9 and rate - 1e-9 <= high <= 100 and high - low > 1
    least, most = np.mean([share_interval(samples[side], 0.5) for side in (live, ~live)], axis=0)
    low, high = interval(samples, 0.5)
    assert least - 3 <= low and high <= most + 3  # 3 points for the luck of the draws


def sitters(generator, people, apart):
    """Three live faces and three prints of each person, who has a bias of their own."""
    subject, live = np.arange(people).repeat(6), np.arange(6 * people) % 2 == 0
    bias = generator.normal(0, 0.6, (people, 2))[subject, live.astype(int)]
    scores = generator.normal(bias + np.where(live, apart, -apart), 0.8)
    labels = np.where(live, "live", "print")
    return pd.DataFrame({"subject": subject, "label": labels, "score": scores})


@pytest.mark.parametrize("apart", [0.8, 2.4])
def test_intervals_cover_the_true_rate_of_few_people(apart):
    generator, true = np.random.default_rng(0), 100 * norm.cdf(-apart)
    tables = [sitters(generator, 12, apart) for _ in range(40)]
    for threshold in (0, None):
        ends = [interval(samples, threshold) for samples in tables]
        assert sum(low <= true <= high for low, high in ends) >= 37


def test_a_paired_interval_is_students_over_people_or_over_seeds():
    generator = np.random.default_rng(0)
    one, other = sitters(generator, 15, 0.5), sitters(generator, 15, 1)
    errors = [100 * ((t.score >= 0) != (t.label == "live")) for t in (other, one)]
    students = ttest_rel(*(each.groupby(one.subject).mean() for each in errors))
    _, *ends = difference(drawn_errors([one], [0]), drawn_errors([other], [0]))
    assert ends == pytest.approx(students.confidence_interval(), abs=1)

    alike = pd.DataFrame({"label": ["live", "print"] * 100, "score": np.arange(200) % 100})
    alike = alike.assign(score=alike.score.where(alike.label == "live", -1))
    alike = alike.merge(pd.Series(range(10), name="subject"), how="cross")
    _, *ends = difference(
        drawn_errors([alike] * 3, [0] * 3), drawn_errors([alike] * 3, [8, 20, 24])
    )
    assert ends == pytest.approx(ttest_rel([4, 10, 12], [0] * 3).confidence_interval(), abs=0.6)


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
        f"```csv\n{table()}```\n",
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
    assert summary_text(summary).splitlines()[2].split() == ["EER", "undefined"]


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
    assert report(text) == report(table()) | {"unscored": 1, "notes": [ANY]}


def test_subjects_widen_the_intervals_and_domains_get_their_own_rates(report):
    header, *rows = table().splitlines()
    named = [f"{row},{'AB'[place % 2]},{place % 2}" for place, row in enumerate(rows)]
    summary = report("\n".join([f"{header},Domain,Subject", *named * 20]))
    unnamed = report("\n".join([f"{header},subject", *rows * 20]))
    assert (summary["people"], unnamed["people"]) == (2, 160)
    assert unnamed["intervals"]["hter"][1] < 35 and summary["intervals"]["hter"][1] > 70
    rates = {name: (own["far"], own["bpcer"]) for name, own in summary["domains"].items()}
    assert rates == {"A": (50, 0), "B": (0, 50)}


def test_a_name_is_one_name_however_its_accent_is_stored(report):
    text = "domain,subject,label,score\nCaf\u00e9,Zo\u00eb,live,1\nCafe\u0301,Zoe\u0308,print,0"
    assert (report(text)["people"], list(report(text)["domains"])) == (1, ["Caf\u00e9"])


def test_the_threshold_comes_from_the_dev_table_alone(report, tmp_path):
    dev = tmp_path / "dev.csv"
    dev.write_text(table(["live", "print"], [0.95, 0.75]))
    summary = report(table(), threshold=None, dev=dev)
    assert (summary["threshold"], summary["bpcer"]) == pytest.approx((0.85, 75))
    assert report(table(), threshold=None)["hter"] is None
    with pytest.raises(UserError, match="not both"):
        report(table(), dev=dev)
    dev.write_text(table(["live"], [0.9]))
    with pytest.raises(UserError, match="needs both live and attack"):
        report(table(), threshold=None, dev=dev)

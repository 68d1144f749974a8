"""review.html in a real browser, and a run with the corrections that it saves."""

import numpy as np
import pandas as pd
import pytest

from chestlab.experiments.metrics.finding_predictions import FindingPredictions
from chestlab.experiments.metrics.number_predictions import NumberPredictions
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.store.tables import read_csv
from tests.experiments.reporting.conftest import ILL
from tests.support.browser import chromium, opened
from tests.support.running import chestlab, read_json, smoke, succeed


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def choose(page, **filters):
    """Set filters by their headings, and return the ids of all pages of cases in order."""
    for heading, value in filters.items():
        page.locator(f"#filters label:text-matches('^{heading}') > select").select_option(label=value)
    ids = []
    while True:
        ids += page.locator(".case").evaluate_all("cards => cards.map(card => card.dataset.id)")
        if page.is_disabled("#next"):
            return ids
        page.click("#next")


def save(page, folder):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(folder / "corrections.csv")
    return folder / "corrections.csv"


def test_a_label_is_suspect_where_a_known_finding_or_a_number_is_far_off():
    rows = np.arange(3)
    truth = np.array([[1, 0, 0], [-1, 0, 1], [0, 1, 0], *[[1, 1, 0], [0, 0, 0]] * 2])  # C is too rare to score
    probability = np.array([[0.9, 0.97, 0], [0.99, 0.1, 0], [0.6, 0.9, 0], *truth[3:]])
    names = pd.DataFrame({"id": list("abcdefg"), "path": list("abcdefg")})
    findings = FindingPredictions(
        list("ABC"), None, truth, probability > 0.5, probability, np.arange(7), attributes=names
    )
    table = PRESENTATIONS["findings"].cases(findings).table[:3]
    assert (table["about"].tolist(), table["suspect"].tolist()) == (["B", "B", "A"], [True, False, False])
    estimate = np.full(3, 50.0)
    number = NumberPredictions(["age"], np.array([52.0, 57, 39]), estimate, estimate - 5, estimate + 5, rows)
    table = PRESENTATIONS["number"].cases(number).table
    assert (table["wrong"].tolist(), table["suspect"].tolist()) == ([False, True, True], [False, False, True])


@pytest.mark.slow
def test_the_page_filters_and_sorts_every_prediction(browser, run):
    table = read_csv(run[0] / "predictions.csv").set_index("id")
    confidence = table.filter(regex="^p_").max(axis=1)
    with opened(browser, run[0] / "review.html") as page:
        assert page.locator(".case").first.locator("img").count() == 6
        assert page.evaluate("Promise.all([...document.images].map(image => image.decode())).then(() => true)")
        ids = choose(page, Order="Least confident")
        assert sorted(ids) == sorted(table.index)
        assert confidence[ids].round(4).is_monotonic_increasing
        assert set(choose(page, Show="Errors")) == set(table.query("label != predicted").index)
        assert set(choose(page, Show="Unfamiliar")) == set(table.query("unfamiliar == 'true'").index)
        wanted = table.query("label == @ILL and site == 'East' and Sex == 'F'")
        assert set(choose(page, Show="All", Label=ILL, Site="East", Sex="F")) == set(wanted.index) != set()
        assert ILL in page.locator(".case").first.inner_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["review.html", "report.html"])
def test_a_page_fits_a_phone(browser, run, name):
    with opened(browser, run[0] / name, width=360) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.slow
def test_saved_marks_correct_the_next_run_which_says_that_they_were_seen(browser, run, command, tmp_path):
    with opened(browser, run[0] / "review.html") as page:
        changed, dropped, kept = choose(page, Label="healthy", Site="North")[:3]
        for name, action in {changed: "change", dropped: "out", kept: "right"}.items():
            page.select_option(f"[data-id='{name}'] .action", action)
        page.fill(f"[data-id='{dropped}'] [type=text]", '=cmd, "lateral"')
        page.reload()
        assert set(choose(page, Show="Marked")) == {changed, dropped, kept}
        file = save(page, tmp_path)
    assert '\'=cmd, "lateral"' in pd.read_csv(file)["note"].tolist()

    assert "holds a different run" in chestlab(*command(run[0], "--corrections", file)).err
    printed = succeed(*command(tmp_path / "again", "--corrections", file, "--reuse", run[0]))
    assert "1 test labels were changed and 1 samples were left out after their predictions were seen" in printed
    for fold in ("folds/0", "folds/1"):
        before, after = (read_csv(one / fold / "splits.csv").set_index("id") for one in (run[0], tmp_path / "again"))
        before.loc[changed, "label"], before.loc[dropped, "split"] = ILL, "unused"
        pd.testing.assert_frame_equal(after, before)
    table, metrics = read_csv(tmp_path / "again/predictions.csv"), read_json(tmp_path / "again/metrics.json")
    as_listed = table["label"].mask(table["id"] == changed, "healthy")
    assert metrics["uncorrected"]["accuracy"] == pytest.approx((as_listed == table["predicted"]).mean())
    assert "Scoring" not in succeed(*command(tmp_path / "again", "--corrections", file))

    with opened(browser, tmp_path / "again/review.html") as page:  # a second review keeps the first one's changes
        assert set(pd.read_csv(save(page, tmp_path))["id"]) == {changed, dropped}


@pytest.mark.slow
def test_findings_and_numbers_are_corrected_too(browser, ward, tmp_path, monkeypatch):
    monkeypatch.setattr("chestlab.experiments.reporting.review.MOST_LARGE", 3)  # so that most images load late
    rows = pd.read_csv(ward).drop(index=12)[["File", "Age"]]
    rows.assign(Findings=(["Mass|Edema", "Mass", "Edema", "No Finding"] * 30)[:119]).to_csv(
        tmp_path / "list.csv", index=False
    )
    for column, options in {"Findings": [], "Age": ["--data.target", "number"]}.items():
        words = [*options, "--data.columns.label", column]
        succeed(*smoke("probe", tmp_path / "list.csv", tmp_path / column, *words))
        table = read_csv(tmp_path / column / "predictions.csv").set_index("id")
        with opened(browser, tmp_path / column / "review.html") as page:
            if column == "Findings":
                with_mass = choose(page, Finding="Mass", Labelled="With it")
                assert set(with_mass) == set(table.query("y_Mass == '1'").index)
            assert page.locator(".panels").count() == page.locator(".case").count() > 3
            card = page.locator(".case").first
            name = card.get_attribute("data-id")
            card.locator(".action").select_option("change")
            if column == "Findings":
                card.get_by_label("Mass", exact=True).uncheck()
                card.get_by_label("Edema", exact=True).check()
            else:
                card.locator(".editor").fill("7.50")
            file = save(page, tmp_path)
        succeed(*smoke("probe", tmp_path / "list.csv", tmp_path / f"{column}-again", *words, "--corrections", file))
        label = read_csv(tmp_path / f"{column}-again/predictions.csv").set_index("id")["label"][name]
        assert label == {"Findings": "Edema", "Age": "7.5"}[column]

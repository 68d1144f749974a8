from typing import Literal

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import chestlab
from chestlab.experiments import api
from chestlab.experiments.config.options import SHORT_NAMES
from chestlab.experiments.model.model import Model
from chestlab.experiments.stages.stage import Stage
from tests.support.running import read_json


class Notes(Stage):
    kind: Literal["notes"]
    text: str

    order = 2

    def plan_node(self, name, planner):
        planner.add(name, self)

    def run(self, step, context):
        return {"text": self.text, "after": step.source.name, "parts": sorted(step.parts)}


def test_a_new_kind_of_stage_needs_nothing_but_its_class(ct, tmp_path):
    def run(name, text):
        settings = {"stages.first": {"kind": "notes", "text": text}}
        chestlab.run(
            "finetune", data=ct, profile="smoke", out=tmp_path / name, reuse=list(tmp_path.iterdir()), settings=settings
        )
        return [read_json(tmp_path / name / "stages" / stage / "done.json") for stage in ("finetune", "first")]

    assert (
        run("a", "x")[1].items()
        >= {"kind": "notes", "text": "x", "after": "finetune", "parts": ["train", "val"]}.items()
    )
    assert [done.get("reused") for done in run("b", "x")] == [True, True]
    assert [done.get("reused") for done in run("c", "y")] == [True, None]


def test_results_are_typed_and_cut_by_site_or_pooled(ct, tmp_path):
    files = sorted(ct.rglob("*.png"))
    rows = [(file, file.parts[-3], file.parts[-2], ["north", "south"][number % 2]) for number, file in enumerate(files)]
    pd.DataFrame(rows, columns=["path", "label", "patient", "hospital"]).to_csv(tmp_path / "list.csv")
    path, results, predictions = chestlab.run(
        "probe", data=tmp_path / "list.csv", profile="smoke", out=tmp_path / "run"
    )
    assert results.as_stored() == read_json(path / "metrics.json")
    assert predictions.scores().accuracy == results.test.accuracy
    sites = {site: part.scores() for site, part in predictions.by("site").items()}
    assert sites.keys() == {"north", "south"}
    assert sum(one.accuracy * one.n for one in sites.values()) == pytest.approx(results.test.accuracy * results.test.n)
    assert predictions.pooled("patient").scores().auc == pytest.approx(results.per_patient.auc)
    assert predictions.pooled("scan").scores().n == results.test.n  # a lone image is a scan of its own


@pytest.mark.parametrize("function", [api.run, api.study])
def test_each_short_option_is_an_argument_that_reaches_the_settings(function, monkeypatch):
    def stop(settings, mapping, **options):
        raise InterruptedError(options)

    monkeypatch.setattr(api.training, "overrides_of", stop)
    given = {name: f"the {name}" for name in SHORT_NAMES}
    with pytest.raises(InterruptedError) as stopped:
        function("probe", **given)
    assert stopped.value.args == (given,)


@pytest.mark.parametrize("function", [api.run, api.study])
def test_a_misspelt_argument_is_named(function):
    with pytest.raises(TypeError, match="unexpected keyword argument 'profil'"):
        function("probe", profil="smoke")


def test_a_study_gives_its_tables(ct, tmp_path):
    study = chestlab.study(
        "split", data=ct, profile="smoke", out=tmp_path, settings={"study": {"recipe": "probe", "seeds": [0, 1]}}
    )
    for row in study.means.itertuples():
        assert row.accuracy_mean == pytest.approx(np.mean([one.test.accuracy for one in study.runs[row.variant]]))
    assert len(study.differences) == 1


@pytest.mark.slow
def test_several_devices_from_python(ct, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = chestlab.run("finetune", data=ct, profile="smoke", devices=2, settings={"stages.finetune.max_time": "1h"})
    assert read_json(run.path / "stages/finetune/done.json")["effective_batch_size"] == 16
    assert run.results.test.n == len(run.predictions.label)


def test_scoring_and_predict_conclude_in_one_place(small_run, ct, tmp_path, monkeypatch):
    conclude = Model.conclude

    def always_covid(model, *encoded, **options):
        answers = conclude(model, *encoded, **options)
        return answers._replace(predicted=torch.zeros_like(answers.predicted))

    monkeypatch.setattr(Model, "conclude", always_covid)
    assert set(chestlab.Predictor(small_run).predict(ct)["predicted"]) == {"covid"}
    scores = chestlab.evaluate(small_run, ct, out=tmp_path).results.test
    assert (scores.recall, scores.specificity) == (1, 0)


def test_arrays_in_any_usual_form_predict_like_their_files(small_run, ct):
    predictor, files = chestlab.Predictor(small_run), sorted(ct.rglob("*.png"))[::20]
    stack, expected = np.stack([np.asarray(Image.open(file)) for file in files]), predictor.predict(files)["p_covid"]
    forms = [stack, list(stack), stack / 255, stack.astype(np.uint16) * 257, np.stack([stack] * 3, axis=-1)]
    for form in [*forms, torch.tensor(stack)[:, None] / 255, [Image.open(file).convert("P") for file in files]]:
        table = predictor.predict(form)
        assert table["p_covid"].tolist() == pytest.approx(expected.tolist(), abs=1e-5)
    assert predictor.predict(stack[0], files[0], stack[1])["path"].tolist() == ["array 0", str(files[0]), "array 1"]
    with pytest.raises(chestlab.ChestlabError, match="is not an image"):
        predictor.predict(np.zeros(9))


def test_embeddings_come_with_their_paths_and_decide_as_predict_does(small_run, ct):
    predictor = chestlab.Predictor(small_run)
    (paths, vectors), table = predictor.embed(ct), predictor.predict(ct)
    assert (paths, vectors.shape) == (table["path"].tolist(), (90, 32))
    logits = predictor.model.nodes[0].decide(torch.tensor(vectors, device=predictor.device))
    assert logits.softmax(dim=1)[:, 0].tolist() == pytest.approx(table["p_covid"].tolist(), abs=1e-5)

import pandas as pd
import pytest
import torch
from pytorch_lightning import Callback
from safetensors.torch import load_file

import chestlab
from chestlab.errors import ChestlabError
from chestlab.experiments.config.nesting import nest
from chestlab.experiments.config.options import parse_value
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.stages.plan import make_plan
from chestlab.experiments.study.study import load_study
from chestlab.lightning_modules import Classifier
from tests.support.running import read_json


class Watch(Callback):
    def on_train_epoch_end(self, trainer, module):
        module.log_dict(
            {
                "steps_seen": float(trainer.global_step),
                "is_public": float(type(trainer.datamodule).__name__ == "ImageDataModule"),
            }
        )

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
        if not trainer.fit_loop._should_accumulate():
            module.log(
                "norm",
                torch.nn.utils.get_total_norm(gradients),
                on_step=False,
                on_epoch=True,
                reduce_fx="max",
                batch_size=1,
            )


def finetune(ct, out, **stage):
    chestlab.run("finetune", data=ct, profile="smoke", out=out, settings={"stages.finetune": stage})
    return pd.read_csv(out / "stages/finetune/history.csv"), read_json(out / "stages/finetune/done.json")


def test_accumulation_clipping_and_a_metric_with_step_in_its_name(ct, tmp_path):
    history, done = finetune(
        ct, tmp_path, accumulate_grad_batches=3, gradient_clip_val=0.01, callbacks=f"{__name__}.Watch"
    )
    assert (history["steps_seen"].tolist(), done["effective_batch_size"]) == ([2, 4], 24)
    assert history["norm"].tolist() == pytest.approx([0.01, 0.01], rel=1e-3)
    assert history["is_public"].all()
    loaded = Classifier.load_from_checkpoint(tmp_path / "stages/finetune/last.ckpt")
    assert loaded.optimization.lr == done["effective_lr"]


@pytest.mark.parametrize("keep", ["best", "average"])
def test_early_stopping_keeps_the_best_epoch_and_stays_stopped_on_resume(ct, tmp_path, keep):
    history, done = finetune(ct, tmp_path, epochs=200, early_stopping=2, keep=keep)
    scores = history.set_index("epoch")["val/balanced_accuracy"]
    assert len(scores) == scores.idxmax() + 2
    assert (done["kept_epoch"], done["averaged_from"]) == (scores[::-1].idxmax(), None)
    weights = (tmp_path / "stages/finetune/weights.safetensors").read_bytes()
    (tmp_path / "stages/finetune/done.json").unlink()
    assert len(finetune(ct, tmp_path, epochs=200, early_stopping=2, keep=keep)[0]) == len(history)
    assert (tmp_path / "stages/finetune/weights.safetensors").read_bytes() == weights


def test_a_time_limit_ends_each_stage_and_the_run_still_finishes(ct, tmp_path):
    limits = {f"stages.{name}": {"epochs": 10_000, "max_time": 0.001} for name in ("moco_target", "finetune")}
    chestlab.run("tsrnet", data=ct, profile="smoke", out=tmp_path, settings=limits)
    for name in ("moco_target", "finetune"):
        assert pd.read_csv(tmp_path / "stages" / name / "history.csv")["step"].tolist() == [1]
    assert all(value.isfinite().all() for value in load_file(tmp_path / "model/weights.safetensors").values())


@pytest.mark.parametrize(
    ("typed", "seconds"), [("90", 90), ("90min", 5400), ("2h", 7200), ("2:00:00", 7200), ("1:02:00:00", 93600)]
)
def test_ways_to_write_a_time(typed, seconds):
    key = "stages.finetune.max_time"
    assert load_config("finetune", nest({key: parse_value(key, typed)})).stages["finetune"].max_time == seconds


def test_a_stage_is_not_reused_in_another_precision(ct, tmp_path, monkeypatch):
    def reused(name, resolved, asked="auto"):
        monkeypatch.setattr(Cluster, "precision", lambda *_: resolved)
        chestlab.run(
            "finetune",
            data=ct,
            profile="smoke",
            out=tmp_path / name,
            reuse=list(tmp_path.glob("first")),
            settings={"hardware.precision": asked},
        )
        return read_json(tmp_path / name / "stages/finetune/done.json").get("reused", False)

    assert [reused("first", "32-true"), reused("half", "bf16-mixed"), reused("named", "32-true", "32")] == [
        False,
        False,
        True,
    ]


def test_keys_do_not_depend_on_loggers(ct):
    settings = {"profile": "smoke", "data": {"path": ct}}
    plain, logged = (make_plan(load_config("finetune", settings | more)) for more in ({}, {"loggers": "some.Logger"}))
    assert plain.steps[0].key == logged.steps[0].key


def test_stand_ins_replace_only_timms_names():
    own = ["mypkg.nets:resnet50", "hf-hub:me/resnet50", {"class_path": "a.B", "init_args": {"backbone": "resnet50"}}]
    overrides = {"profile": "smoke", "network": {"backbones": ["ranet:resnet50.tv_in1k", *own]}}
    network = load_study("split", overrides).trials[0].config.network
    assert network.model_dump()["backbones"] == ["ranet:tiny_resnet", *own]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages.head.classifier": "sklearn.ensemble.RandomForestClassifier"}, "cannot be a head"),
        ({"stages.finetune.callbacks": "collections.OrderedDict"}, "must give a Callback"),
        ({"callbacks": {"class_path": f"{__name__}.Watch", "init_args": {"x": 1}}}, "cannot be built"),
        ({"loggers": "nowhere.Logger"}, "cannot be imported"),
        ({"network.head": "nowhere.Head"}, "cannot be imported"),
        ({"stages.extra.kind": "mocco"}, "there is no kind 'mocco'"),
        ({"stages.finetune.max_time": "soon"}, "max_time"),
    ],
)
def test_a_part_that_cannot_work_is_refused_before_training(ct, tmp_path, settings, message):
    with pytest.raises(ChestlabError, match=message):
        chestlab.run("tsrnet", data=ct, profile="smoke", out=tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()


def test_an_epoch_that_is_not_validated_has_no_figures_and_is_not_kept(ct, tmp_path):
    history, done = finetune(ct, tmp_path, epochs=5, validate_every=3)
    scores = history.set_index("epoch")["val/balanced_accuracy"].dropna()
    assert scores.index.tolist() == [2, 5]
    assert done["kept_epoch"] == scores[::-1].idxmax()


@pytest.mark.parametrize(
    ("changes", "apart"),
    [({}, 2), ({"batch_size": 16}, 3), ({"batch_size": 4}, 1), ({"epochs": 31}, 1), ({"early_stopping": 5}, 1)],
)
def test_only_many_short_epochs_are_validated_less_often(ct, changes, apart):
    settings = {"profile": "smoke", "data": {"path": ct}, "stages": {"finetune": {"epochs": 50} | changes}}
    (step,) = make_plan(load_config("finetune", settings)).steps
    assert step.stage.epochs_between_validations(step) == apart

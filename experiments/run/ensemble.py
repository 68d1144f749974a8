"""The end of a run with folds: their models become one ensemble, and their predictions one result."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from chestlab.datamodules.attributes import column_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.evaluation.scoring import (
    Outputs,
    add_guard,
    features_of,
    limit_opacity,
    node_logits,
    predictions_from,
    run_model,
    settle_decision,
)
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.model.model import Model
from chestlab.experiments.run.finish import Scored, write_results
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.store.folder import RunFolder


def finish_folds(plan: Plan, folders: Sequence[RunFolder], context: Context, missing: list[str]) -> None:
    """Join the models of the folds into an ensemble, score it, and write the results.

    All ranks must call this together, but the leader works alone, because only it can read the folds' files.

    Args:
        plan: The plan of the whole run.
        folders: The run folder of each fold.
        context: The context of the whole run.
        missing: The results to write, as keys of `RESULTS`.
    """
    context.cluster.on_leader(lambda: write_results(plan, context, _score(plan, folders, context), missing))


def _score(plan: Plan, folders: Sequence[RunFolder], context: Context) -> Scored:
    config, split, store = plan.config, plan.data.split, context.features.on_this_rank()
    members, splits = [Model.load(one.path, trust=True) for one in folders], [one.data.split for one in plan.folds]
    nodes = [copy(node) for member in members for node in member.nodes]  # the ensemble numbers their views anew
    views = [member.view_of(place) for member in members for place in range(len(member.nodes))]
    model = Model.assemble(plan.target, split, nodes, config.recipe, views).use_rule(config.evaluation.rule)

    def validated(member: Model, images: ImageSet) -> BasePredictions:
        return predictions_from(member, node_logits(member, features_of(member, images, store)), images)

    trained = list(zip(members, splits, strict=True))
    val = BasePredictions.joined([validated(member, one.part("val")) for member, one in trained])
    settle_decision(model, val, config.evaluation.sensitivity)
    trained_on = split.part("train") if split.given else split.part("train", "test")
    add_guard(model, trained_on, None, store.cluster)
    limit_opacity(model, trained_on, store.cluster)
    facts = {"folds": [_fold(number, folder, plan.folds[number]) for number, folder in enumerate(folders)]}
    if split.given:
        test = split.part("test")
        return Scored(model, val, run_model(model, test, store), [(split.part("train"), test)], facts=facts)
    tested = [run_model(member, one.part("test"), store) for member, one in trained]
    folds = [
        replace(one, predictions=one.predictions.but(fold=np.full(len(one.predictions.label), number)))
        for number, one in enumerate(tested)
    ]
    pairs = [(one.part("train"), one.part("test")) for one in splits]
    outputs = Outputs.joined(folds)
    if config.leave_out:
        site = column_of(split.images, config.leave_out, "--leave-out").set_axis(split.images.rows["id"])
        left_out = site[outputs.predictions.column("id")].to_numpy(object)
        outputs = replace(outputs, predictions=outputs.predictions.but(left_out=left_out))
        facts["sites_left_out"] = [site[test.rows["id"].iloc[0]] for _, test in pairs]
    return Scored(model, val, outputs, pairs, members, facts)


def _fold(number: int, folder: RunFolder, plan: Plan) -> Any:
    return folder.results().as_fold(number, plan.data.split.scheme or f"fold {number}")

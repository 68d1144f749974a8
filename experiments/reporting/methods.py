"""What a run really did, as a paragraph for a paper and as a command. Neither holds a path or a patient's id."""

import shlex
from collections.abc import Iterator
from typing import Any

from chestlab import __version__
from chestlab.datamodules.corrections import is_relabelled
from chestlab.experiments.config.documents import shipped
from chestlab.experiments.config.nesting import flatten
from chestlab.experiments.config.options import SHORT_NAMES
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.reporting.population import Population
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.stages.step import Step
from chestlab.experiments.store.folder import RunFolder
from chestlab.lightning_modules.networks.sources import without_path
from chestlab.settings import as_typed

_TRAINING = {
    "segmenter": "A U-Net was trained to segment the lungs",
    "moco": "The backbone was pretrained without labels by momentum contrast (MoCo)",
    "pretrain": "The backbone was pretrained on a second labelled set",
    "classifier": "The network was trained",
    "pooling": "A layer that pools the slices of a scan was trained",
}
_HEADS = {"linear": "A linear model", "elm": "An extreme learning machine", "snn": "A Schmidt neural network"}
_OPTIMIZERS = {"adamw": "AdamW", "sgd": "SGD"}
_KEPT_TOGETHER = {
    "patients": "by patient, with duplicates kept together",
    "inferred patients": "by patient, as inferred from the order and likeness of the images",
    "duplicates only": "with duplicates kept together, but without an id for every patient",
    "nothing": "at random, without regard to patients",
}
_NAMED_IN_TASK = 4  # outputs; the words for a task may name no more
_OPTIONS = {key: name.replace("_", "-") for name, key in SHORT_NAMES.items()}


def methods_of(plan: Plan, folder: RunFolder, results: AnyResults, population: Population) -> str:
    """Return a methods paragraph for the run with this `plan`, `folder`, `results` and `population`."""
    presentation = PRESENTATIONS[results.kind]
    unit = "patient" if results.kept_together == "patients" else "group of related images"
    sentences = [
        f"We trained a model to {presentation.task(results)}, with chestlab {__version__}.",
        *([f"Its outputs are {', '.join(results.classes)}."] if len(results.classes) > _NAMED_IN_TASK else []),
        *_of_data(plan, results, population),
        *_of_network(plan),
        *_of_training(plan, folder),
        presentation.calibrated(results),
        f"Test figures have 95% intervals that treat each {unit} as one unit, and leave out the variance of training.",
    ]
    return " ".join(sentences)


def command_of(config: RunConfig) -> str:
    """Return the command that gives `config`, with capitals in place of paths and of values that could be ids."""
    is_shipped = config.recipe in shipped("recipe")
    words, data = ["chestlab run", config.recipe if is_shipped else "RECIPE.yaml"], config.data
    for key in ("path", "unlabeled", "pretrain", "masks", "corrections"):
        if given := getattr(data, key):
            option = _OPTIONS[f"data.{key}"]
            words += [f"--{option} {option.upper().replace('-', '_')}"] * (len(given) if isinstance(given, list) else 1)
    hidden = {f"data.where.{column}": "VALUES" for column in data.where}
    hidden |= {f"data.columns.{role}": heading for role, heading in data.columns.named.items()}
    hidden |= {"data.patient_pattern": "PATTERN"} if data.patient_pattern else {}
    hidden |= {"data.patient_ids": data.patient_ids} if data.patient_ids != "auto" else {}
    changed = hidden | (_changed_from_recipe(config) if is_shipped else {})
    words += [
        f"{shlex.quote('--' + _OPTIONS.get(key, key))} {shlex.quote(as_typed(value))}" for key, value in changed.items()
    ]
    return " ".join(words)


def _changed_from_recipe(config: RunConfig) -> dict[str, Any]:
    """Stages are compared with those of the same `lungs`, which adds or drops one."""
    try:
        plain = load_config(config.recipe, {"profile": config.profile})
        recipe = load_config(config.recipe, {"profile": config.profile, "lungs": config.lungs}).shareable()
    except ValueError:  # a file of the user's has the name of a shipped recipe, and a profile of its own
        return {}
    own = config.shareable()
    changed: dict[str, Any] = {"profile": config.profile} if config.profile != "full" else {}
    changed |= {"lungs": config.lungs} if config.lungs != plain.lungs else {}
    changed |= {f"stages.{name}": None for name in recipe["stages"] if name not in own["stages"]}
    if label_map := own["data"].pop("map"):  # a label may hold a dot, so it cannot be part of a dotted key
        changed["data.map"] = label_map
    before = flatten(recipe)
    for key, value in flatten(own).items():
        if value != before.get(key):
            changed[key] = "CHECKPOINT" if key.endswith("checkpoint") else value
    return changed


def _of_data(plan: Plan, results: AnyResults, population: Population) -> Iterator[str]:
    split, config, (found, *_, used) = plan.data.split, plan.config, population.steps
    rows = split.images.rows[split.images.rows["split"] != "unused"]
    who = f" of {rows['group'].nunique():,} patients" if results.kept_together == "patients" else ""
    sites = f" from {count} sites" if (count := rows["source"][rows["source"] != ""].nunique()) > 1 else ""
    excluded = [f"{n:,} {reason}" for step in population.steps for reason, n in step.excluded.items()]
    yield f"Of {found.size:,} files, we used {used.size:,} {results.level}s{who}{sites}" + (
        f", and excluded {'; '.join(excluded)}." if excluded else "."
    )
    if corrected := is_relabelled(rows).sum():
        yield f"A review changed {corrected:,} of their labels."

    def size(part: str) -> str:
        return _span([f"{count:,}" for count in sorted(population.ends[part])])

    sizes = f"{size('train')} for training, {size('val')} for validation"
    how = "as the data prescribes" if split.given else _KEPT_TOGETHER[results.kept_together]
    if results.left_out:
        yield f"Each {results.left_out} was left out in turn for testing, and the rest was split {how}, into {sizes}."
    elif results.is_out_of_fold:
        yield f"They were split {how}, into {len(plan.folds)} folds."
        yield f"Each fold had {sizes} and {size('test')} for testing."
    else:
        each = f" in each of {len(plan.folds)} folds," if plan.folds else ""
        yield f"They were split {how}, into {sizes}{each} and {size('test')} for testing."
    if plan.folds:
        scored = " Each figure comes from the fold that held that image out." if results.is_out_of_fold else ""
        yield f"The final model averages the {len(plan.folds)} folds' models.{scored}"
    trimmed = "had their margins trimmed and " if config.data.trim_margins else ""
    lungs = {"crop": "cropped to the lungs and ", "mask": "cropped and masked to the lungs, and "}.get(config.lungs, "")
    yield f"Images {trimmed}were {lungs}resized to {config.data.image_size} by {config.data.image_size} pixels."


def _of_network(plan: Plan) -> Iterator[str]:
    first = (plan.folds or [plan])[0]
    for node, step in first.last_steps.items():
        network = step.network
        start = "published weights" if network.pretrained else "random weights"
        start = "the weights of an earlier training" if network.checkpoint else start
        names = " and ".join(without_path(name) for name in network.names)
        where = f"At the node '{node}' of a class tree, the" if len(first.last_steps) > 1 else "The"
        is_trained = any(one.stage.kind in ("moco", "multitask", "pretrain", "classifier") for one in first.steps)
        use = "started from" if is_trained and not getattr(network, "frozen", False) else "was frozen at"
        adapted = f", and was tuned through {network.adapter} adapters" if network.adapter else ""
        yield f"{where} backbone, {names}, {use} {start}{adapted}."


def _of_training(plan: Plan, folder: RunFolder) -> Iterator[str]:
    folders = [folder.fold(number) for number in range(len(plan.folds))] or [folder]
    first = (plan.folds or [plan])[0]
    for step in first.steps:
        done, kind = folders[0].done(step.name), step.stage.kind
        node = f" for the node '{step.name.partition('.')[2]}'" if step.stage.decides and "." in step.name else ""
        if "effective_lr" in done:
            what = _TRAINING.get(kind, f"The stage '{step.name}' was trained")
            yield f"{what}{node} {_schedule(step, folders)}."
        elif kind == "borrowed_segmenter":
            yield "The lungs were found by a U-Net from an earlier run."
        elif kind == "head":
            yield _head(step, node)
        elif kind != "features":
            yield f"The stage '{step.name}' was applied."
    if any(step.balances for step in first.steps):
        yield "The classes were given equal weight."
    if any(step.balances_sites for step in first.steps):
        yield "Within each class, the sites were given equal weight."


def _schedule(step: Step, folders: list[RunFolder]) -> str:
    records = [one.done(step.name) for one in folders]
    done, optimizer = records[0], getattr(getattr(step.stage, "optimizer", None), "name", "")
    epochs = _span([str(count) for count in sorted(len(one.history(step.name)) for one in folders)])
    kept = _span([str(epoch) for epoch in sorted(one.get("kept_epoch", 0) for one in records)])
    keeping = f"keeping the weights of epoch {kept}"
    if done.get("averaged_from") and done["averaged_from"] < done["kept_epoch"]:
        keeping = f"keeping the mean weights of epochs {done['averaged_from']} to {done['kept_epoch']}"
    return (
        f"for {epochs} {'epoch' if epochs == '1' else 'epochs'} "
        f"({_OPTIMIZERS.get(optimizer, optimizer)}, a peak learning rate of "
        f"{done['effective_lr']:.3g}, batches of {done['effective_batch_size']}), {keeping}"
    )


def _head(step: Step, node: str) -> str:
    settings = step.stage.model_dump(mode="json")
    classifier, reducer, copies = (settings[name] for name in ("classifier", "reducer", "copies"))
    reduced = f", reduced to {settings['components']} by {str(reducer).upper()}" if reducer != "none" else ""
    augmented = (
        f", with {copies} augmented {'copy' if copies == 1 else 'copies'} of each training image" if copies else ""
    )
    head = (
        _HEADS.get(classifier, f"A head of the kind '{classifier}'") if isinstance(classifier, str) else "A custom head"
    )
    return f"{head} was fitted{node} on the network's features{reduced}{augmented}."


def _span(ordered: list[str]) -> str:
    return ordered[0] if ordered[0] == ordered[-1] else f"{ordered[0]} to {ordered[-1]}"

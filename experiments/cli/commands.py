"""What each command does. Each imports what it needs, when it runs."""

import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from chestlab.errors import ChestlabError, bullet_list
from chestlab.experiments.config.nesting import nest
from chestlab.experiments.config.options import parse_options, parse_value
from chestlab.experiments.training.launch import adopt_launcher, launched_processes, relaunch

if TYPE_CHECKING:
    from chestlab.datamodules.layouts import Selection
    from chestlab.experiments.config.schema import HardwareSettings
    from chestlab.experiments.training.cluster import Cluster


class Invocation(NamedTuple):
    words: list[str]  # the whole command line
    settings: list[str]  # the words that argparse does not know


def demo(arguments: Namespace, invocation: Invocation) -> None:
    _refuse_settings(invocation)
    from chestlab.experiments.demo import run_demo

    run_demo(arguments.out)


def run(arguments: Namespace, invocation: Invocation) -> int:
    adopt_launcher()
    from chestlab.experiments.config.recipes import dump_config, load_config

    config = load_config(arguments.recipe, _overrides(arguments, invocation))
    if arguments.print_config:
        print(dump_config(config), end="")
        return 0
    from chestlab.experiments.run import runner
    from chestlab.experiments.run.preparation import prepare
    from chestlab.experiments.training.cluster import Cluster

    recipe = Path(arguments.recipe)
    repeats_a_run = recipe.name == "config.yaml" and recipe.with_name("run.json").is_file()
    places = arguments.out, arguments.reuse, recipe.parent if repeats_a_run else None
    return _on_devices(
        config.hardware,
        invocation,
        check=lambda: prepare(config, Cluster.alone(), *places),
        work=lambda cluster: runner.run(config, cluster, *places),
    )


def study(arguments: Namespace, invocation: Invocation) -> int:
    adopt_launcher()
    os.environ.pop("WANDB_RUN_ID", None)  # it would merge all the study's runs into one
    from chestlab.experiments.study.study import check_study, load_study, run_study

    loaded = load_study(arguments.name, _overrides(arguments, invocation))
    return _on_devices(
        loaded.trials[0].config.hardware,
        invocation,
        check=lambda: check_study(loaded, arguments.out, arguments.reuse),
        work=lambda cluster: run_study(loaded, cluster, arguments.out, arguments.reuse),
    )


def audit(arguments: Namespace, invocation: Invocation) -> None:
    from chestlab.experiments.reporting.audit import write_audit

    write_audit(arguments.path, arguments.out, arguments.against, _selection(invocation))


def predict(arguments: Namespace, invocation: Invocation) -> None:
    _refuse_settings(invocation)
    from chestlab.experiments.inference.predictor import Predictor
    from chestlab.terminal import notify, say

    predictor = Predictor(arguments.run)
    if predictor.model.card.synthetic:
        notify("This model was trained on synthetic pictures. Its answers on real ones mean nothing.")
    count, failures = predictor.write_csv(arguments.paths, arguments.out, arguments.gradcam)
    say(f"{count} predictions in {arguments.out}")
    if failures:
        raise ChestlabError(f"No prediction for:{bullet_list(failures)}")


def evaluate(arguments: Namespace, invocation: Invocation) -> None:
    mapping = {}
    for entry in arguments.map:
        theirs, equals, ours = entry.rpartition("=")
        if not equals:
            raise ChestlabError(f"--map takes THEIRS=OURS, not '{entry}'.")
        mapping[theirs.strip()] = [name.strip() for name in ours.split(",") if name.strip()]
    from chestlab.experiments.evaluation.external import Evaluation, evaluate_run
    from chestlab.experiments.reporting.summary import print_results

    options = Evaluation(_selection(invocation), mapping, arguments.only, arguments.blank, arguments.other_patients)
    print_results(evaluate_run(arguments.run, arguments.data, arguments.out, options))


def compare(arguments: Namespace, invocation: Invocation) -> None:
    _refuse_settings(invocation)
    from chestlab.experiments.evaluation.compare import compare_runs

    compare_runs([arguments.first, *arguments.others])


def export(arguments: Namespace, invocation: Invocation) -> None:
    _refuse_settings(invocation)
    from chestlab.experiments.inference.export import export_onnx

    difference = export_onnx(arguments.run, arguments.out)
    print(f"Wrote {arguments.out}. onnxruntime and PyTorch differ by at most {difference:.1g} in probability.")


def _on_devices(
    hardware: "HardwareSettings", invocation: Invocation, check: Callable[[], Any], work: Callable[["Cluster"], Any]
) -> int:
    from chestlab.experiments.training.cluster import choose_device, join_cluster
    from chestlab.terminal import notify

    launched = launched_processes()
    if launched is None and hardware.devices > 1:
        # Bad input is reported once, and the cache is built once, before any other process starts.
        choose_device(hardware.accelerator, hardware.devices - 1)
        check()
        return relaunch(hardware.devices, invocation.words)
    if launched and hardware.devices not in (1, launched):
        notify(f"The launcher started {launched} processes, which replaces the setting of {hardware.devices} devices.")
    with join_cluster(hardware.accelerator) as cluster:
        work(cluster)
    return 0


def _overrides(arguments: Namespace, invocation: Invocation) -> dict[str, Any]:
    short = {
        name.removeprefix("set:"): text
        for name, text in vars(arguments).items()
        if name.startswith("set:") and text is not None
    }
    options = {key: parse_value(key, text) for key, text in short.items()} | parse_options(invocation.settings)
    if launched := launched_processes():
        options.setdefault("hardware.devices", launched)
    return nest(options)


def _selection(invocation: Invocation) -> "Selection":
    from chestlab.datamodules.layouts import Selection
    from chestlab.experiments.config.validation import validate

    options = parse_options(invocation.settings)
    known = [["data", name] for name in Selection.model_fields]
    if unknown := [key for key in options if key.split(".")[:2] not in known]:
        raise ChestlabError(f"This command has no option --{unknown[0]}. See its --help.")
    return validate(Selection, nest(options).get("data", {}), "data")


def _refuse_settings(invocation: Invocation) -> None:
    if invocation.settings:
        raise ChestlabError(f"This command does not take {' '.join(invocation.settings)}. See its --help.")

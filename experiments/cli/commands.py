"""One function for each command, which passes the parsed command line on to the code that does the work.

Each takes `arguments`, which argparse has parsed, and `words`, the dotted or unknown options that it left over. Bad
input raises `ChestlabError`.
"""

import json
from argparse import Namespace
from typing import Any

from chestlab.errors import ChestlabError, bullet_list
from chestlab.experiments import api
from chestlab.experiments.config.nesting import merge, nest, unite
from chestlab.experiments.config.options import SHORT_NAMES, parse_options, parse_value
from chestlab.experiments.distributed.launch import adopt_launcher


def demo(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab demo`, which trains three recipes on synthetic images."""
    _refuse_settings(words)
    from chestlab.experiments.commands.demo import run_demo

    run_demo(arguments.out)


def data(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab data`, which downloads the named set or lists the known ones."""
    _refuse_settings(words)
    if arguments.name is not None:
        api.download(arguments.name, out=arguments.out, yes=arguments.yes)
    elif arguments.out or arguments.yes:
        raise ChestlabError("Name the set to download, as in `chestlab data montgomery`. `chestlab data` lists them.")
    else:
        from chestlab.datamodules.downloads.command import list_sets

        list_sets()


def run(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab run`, which trains and scores a recipe or prints its settings."""
    settings = _settings(arguments, words)
    if arguments.print_config:
        from chestlab.experiments.config.recipes import dump_config, load_config

        print(dump_config(load_config(arguments.recipe, settings)), end="")
    else:
        api.run(arguments.recipe, out=arguments.out, reuse=arguments.reuse, settings=settings)


def study(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab study`, which compares the variants of a recipe."""
    api.study(arguments.name, out=arguments.out, reuse=arguments.reuse, settings=_settings(arguments, words))


def tune(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab tune`, which searches for a recipe's best settings."""
    options = {name: getattr(arguments, name) for name in ("trials", "max_time", "space", "metric", "out", "reuse")}
    api.tune(arguments.recipe, settings=_settings(arguments, words), **options)


def audit(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab audit`, which checks data for duplicates, leaks and shortcuts."""
    paths = [*arguments.paths, *arguments.data]
    if not paths:
        raise ChestlabError("Name the data to audit, as in `chestlab audit scans/`.")
    settings = parse_options(words)
    api.audit(paths, against=arguments.against, out=arguments.out, mapping=_mapping(arguments), settings=settings)


def predict(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab predict`. If some files cannot be read, the rest are written and then the command fails."""
    _refuse_settings(words)
    from chestlab.experiments.hubs.names import locate_run
    from chestlab.experiments.model.card import holds_segmenter
    from chestlab.terminal import say

    arguments.run = locate_run(arguments.run)
    write_predictions = _predict_masks if holds_segmenter(arguments.run) else _predict_classes
    count, failures, summary = write_predictions(arguments)
    say("\n".join([f"{count} predictions in {arguments.out}", *summary]))
    if failures:
        raise ChestlabError(f"No prediction for:{bullet_list(failures)}")


def _predict_classes(arguments: Namespace) -> tuple[int, list[str], list[str]]:
    from chestlab.experiments.predict.predictor import Predictor
    from chestlab.terminal import notify

    options = {name: getattr(arguments, name) for name in ("trust", "rule", "per_scan", "devices", "uids")}
    predictor = Predictor(arguments.run, **options)
    if predictor.model.card.synthetic:
        notify("This model was trained on synthetic images. Its answers on real ones mean nothing.")
    written = predictor.write_csv(arguments.paths, arguments.out, arguments.gradcam, arguments.slices, arguments.masks)
    return *written, predictor.summary


def _predict_masks(arguments: Namespace) -> tuple[int, list[str], list[str]]:
    from chestlab.experiments.predict.segmenter import predict_masks

    if arguments.gradcam or arguments.slices or arguments.per_scan or arguments.rule or arguments.uids:
        raise ChestlabError(
            f"{arguments.run} is a lung segmenter. --gradcam, --slices, --per-scan, --rule and --uids are for "
            "classifiers."
        )
    return *predict_masks(arguments.run, arguments.paths, arguments.out, arguments.masks), []


def evaluate(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab evaluate`, and print the model's results on the other set."""
    options = {name: getattr(arguments, name) for name in ("out", "only", "blank", "other_patients", "trust", "rule")}
    options |= {"devices": arguments.devices, "wandb": arguments.wandb}
    evaluated = api.evaluate(
        arguments.run, arguments.data, mapping=_mapping(arguments), settings=parse_options(words), **options
    )
    from chestlab.experiments.reporting.summary import print_results

    print_results(evaluated.results)
    print(f"Report: {evaluated.path / 'report.html'}")


def adapt(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab adapt`, and print the adapted model's results if there were labels."""
    options = {name: getattr(arguments, name) for name in ("out", "ignore_labels", "other_patients", "trust", "wandb")}
    adapted = api.adapt(
        arguments.run, arguments.data, mapping=_mapping(arguments), settings=parse_options(words), **options
    )
    from chestlab.experiments.reporting.summary import print_results

    if adapted.results:
        print_results(adapted.results)
    print(f"The adapted model is in {adapted.path}.")


def compare(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab compare`, and print the comparison."""
    _refuse_settings(words)
    from chestlab.experiments.cli.comparison import print_comparison

    print_comparison(api.compare(arguments.first, *arguments.others))


def export(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab export`, which writes a model as an ONNX file."""
    _refuse_settings(words)
    from chestlab.experiments.hubs.names import locate_run
    from chestlab.experiments.predict.export import export_onnx

    difference = export_onnx(locate_run(arguments.run), arguments.out, arguments.trust, arguments.rule)
    print(f"Wrote {arguments.out}. onnxruntime and PyTorch differ by at most {difference:.1g}.")


def cache(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab cache`, which shows the size of the image cache and can clear it."""
    _refuse_settings(words)
    from chestlab.datamodules.cache.decoding import cache_folder, cache_limit, cache_usage, clear_cache

    folder = cache_folder(arguments.folder)
    if arguments.clear:
        print(f"Freed {clear_cache(folder) / 1e6:,.1f} MB.")
    used = cache_usage(folder)
    in_use = " A running job is using that." if arguments.clear and used else ""
    print(f"{folder} holds {used / 1e6:,.1f} MB, of at most {cache_limit() / 1e6:,.0f} (CHESTLAB_CACHE_GB).{in_use}")


def doctor(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab doctor`, which checks the machine for what a run needs."""
    adopt_launcher()
    from chestlab.experiments.commands.doctor import run_doctor
    from chestlab.experiments.config.recipes import load_config

    settings, named = _settings(arguments, words), [arguments.recipe] if arguments.recipe else []
    config = load_config(arguments.recipe or "tsrnet", settings)
    run_doctor(config, bool(named), ["doctor", f"--settings={json.dumps(settings)}", *named])


def workspace(arguments: Namespace, words: list[str]) -> None:
    """Run `chestlab workspace`, which saves a view of the runs in a W&B project."""
    _refuse_settings(words)
    from chestlab.experiments.reporting.workspace import save_workspace

    print(f"The workspace is at {save_workspace(arguments.runs, arguments.wandb, arguments.name)}")


def _settings(arguments: Namespace, words: list[str]) -> dict[str, Any]:
    typed = {key: getattr(arguments, name, None) for name, key in SHORT_NAMES.items()}
    options = {key: _parsed(key, text) for key, text in typed.items() if text is not None}
    if getattr(arguments, "map", None):
        options["data.map"] = _mapping(arguments)
    return merge(json.loads(arguments.settings), unite(nest(options), nest(parse_options(words))))


def _parsed(key: str, typed: str | list[str]) -> Any:
    """Parse an option's value. A repeatable option arrives as a list, which is unwrapped if it has one value."""
    if isinstance(typed, str):
        return parse_value(key, typed)
    values = [parse_value(key, text) for text in dict.fromkeys(typed)]
    return values if len(values) > 1 else values[0]


def _mapping(arguments: Namespace) -> dict[str, list[str]]:
    from chestlab.datamodules.samples import class_key

    mapping, meanings = {}, dict[str, set[str]]()
    for entry in arguments.map:
        theirs, equals, ours = entry.rpartition("=")
        if not equals:
            raise ChestlabError(f"--map takes THEIRS=OURS, not '{entry}'.")
        theirs, names = theirs.strip(), [name.strip() for name in ours.split(",") if name.strip()]
        meaning = set(map(class_key, names))
        if meanings.setdefault(class_key(theirs), meaning) != meaning:
            raise ChestlabError(
                f"--map gives '{theirs}' two meanings. If it stands for several of the model's classes, "
                f"list them in one entry, as in --map '{theirs}=A,B'."
            )
        mapping[theirs] = names
    return mapping


def _refuse_settings(words: list[str]) -> None:
    if words:
        raise ChestlabError(f"This command does not take {' '.join(words)}. See its --help.")

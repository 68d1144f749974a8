"""The argument parser and entry point. It imports nothing heavy, so that help and usage errors appear at once."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chestlab import __version__
from chestlab.errors import ChestlabError, ProcessFailed, ReportedByLeader
from chestlab.experiments.cli import commands
from chestlab.experiments.config.documents import shipped
from chestlab.experiments.config.nesting import given_twice

_SETTINGS_HELP = (
    "Every other setting is an option with a dotted name, as in `--stages.finetune.epochs 20` or "
    "`--network.backbones resnet18`. `chestlab run RECIPE --print-config` lists them all."
)
_TUNE_HELP = (
    "A space is a YAML file that gives each dotted key a list of values, or a range such as "
    f"`{{min: 1, max: 1000, log: true}}`. The same command resumes. {_SETTINGS_HELP}"
)
_WHEN_TUNING = {
    "--folds": "score each trial over this many inner folds; by default 3",
    "--leave-out": "score each trial on every site, or other value of this column, left out in turn",
    "--workers": "run this many trials at the same time, one on each device",
}
_RUN_HELP = "the folder of a finished run, or wandb:ENTITY/PROJECT/NAME:ALIAS"
_OUT_HELP = "the output folder; by default %(default)s"


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Errors in the user's input are printed without a traceback.

    Args:
        argv: The words after `chestlab`. By default they come from `sys.argv`.

    Returns:
        The exit code, which is 0 on success.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a character that the locale cannot encode must not end a run
    words = list(sys.argv[1:] if argv is None else argv)
    parser = build_parser()
    plain, dotted = _take_dotted_options(words)
    try:
        arguments, unknown = parser.parse_known_args(plain)
        arguments.command(arguments, dotted + unknown)
        return 0
    except ProcessFailed as failure:
        return failure.exit_code
    except ChestlabError as error:
        print(f"Error: {error}", file=sys.stderr)
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        print(f"Error: {error.strerror or error}{where}", file=sys.stderr)
    except ReportedByLeader:
        pass
    except KeyboardInterrupt:
        return 130
    return 1


class _StoreOnce(argparse.Action):
    """Replaces argparse's default action, which lets the last of a repeated option win silently."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        earlier = vars(namespace).setdefault("_given", {}).setdefault(self.dest, values)
        if earlier is not values and earlier != values:
            raise given_twice(str(option), earlier, values)
        setattr(namespace, self.dest, values)


def _take_dotted_options(words: list[str]) -> tuple[list[str], list[str]]:
    """Separate the dotted options, with their values, from the other words.

    argparse does not know them, and would mistake their values for positional arguments.
    """
    plain, dotted = list[str](), list[str]()
    wants_value = False
    for word in words:
        is_dotted = word.startswith("--") and "." in word.split("=")[0]
        (dotted if is_dotted or (wants_value and not word.startswith("--")) else plain).append(word)
        wants_value = is_dotted and "=" not in word
    return plain, dotted


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of every command. Dotted options, such as `--data.classes`, are not among its arguments."""
    parser = argparse.ArgumentParser(
        "chestlab",
        description="Train, evaluate and run models that predict classes, findings or a number from chest CT and "
        "X-ray. For research, not diagnosis.",
        epilog="To begin, run `chestlab data sarscov2-ct` and then `chestlab run robust --data sarscov2-ct`.",
    )
    parser.add_argument("--version", action="version", version=f"chestlab {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        sub.register("action", None, _StoreOnce)
        sub.set_defaults(command=getattr(commands, name))
        return sub

    demo = add("demo", "Try three recipes on synthetic chests, with no download.")
    demo.add_argument("--out", type=Path, default=Path("runs/demo"), metavar="DIR", help=_OUT_HELP)

    data = add("data", "List the known public sets, or download one. Its name then works as a data path.")
    data.add_argument("name", nargs="?", metavar="NAME", help="the set to download; without it, the sets are listed")
    data.add_argument("--out", type=Path, metavar="DIR", help="download to DIR/NAME; by default DIR is CHESTLAB_DATA")
    data.add_argument("--yes", action="store_true", help="start a large download without asking")

    run = add("run", "Train and score a model, or pretrain a backbone. The same command resumes.", _SETTINGS_HELP)
    run.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or: {', '.join(shipped('recipe'))}")
    _add_run_options(run)
    run.add_argument("--print-config", action="store_true", help="show every setting and stop")

    study = add("study", "Compare variants of a recipe over seeds or folds, in one table.", _SETTINGS_HELP)
    study.add_argument("name", metavar="NAME", help=f"a YAML file, or: {', '.join(shipped('study'))}")
    _add_run_options(study)

    tune = add("tune", "Search for a recipe's best settings, and score the winner once on the test set.", _TUNE_HELP)
    tune.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a built-in recipe that makes a classifier")
    tune.add_argument("--trials", type=int, metavar="N", help="the number of trials; by default 20")
    tune.add_argument("--max-time", metavar="TIME", help="begin no trial after this long, such as 90min or 8h")
    tune.add_argument("--space", type=Path, metavar="FILE", help="the settings to vary; by default the recipe's space")
    tune.add_argument("--metric", metavar="NAME", help="what chooses the winner; by default auc, or mae for a number")
    _add_run_options(tune, _WHEN_TUNING)

    data_help = (
        "`--data.columns.path NAME` names a manifest's heading (or label, patient, source, split). "
        "`--data.where.COLUMN A,B` keeps only such rows, and `--data.classes A,B` only those classes. "
        "`--data.patient_pattern REGEX` finds patient ids in paths. "
        "`--data.skip_bad true` leaves out the rows that cannot be used."
    )
    audit = add("audit", "Check one data set or several for duplicates, leaks and shortcuts.", data_help)
    audit.add_argument("paths", type=Path, nargs="*", metavar="PATH", help="folders, manifests or a sets.yaml")
    audit.add_argument("--data", type=Path, action="append", default=[], metavar="PATH", help="the same as PATH")
    _add_map(audit)
    audit.add_argument("--against", type=Path, metavar="PATH", help="a second set, to look for images in both")
    audit.add_argument("--out", type=Path, default=Path("runs/audit"), metavar="DIR", help=_OUT_HELP)

    predict = add("predict", "Run a trained model on files, folders or DICOM series.")
    predict.add_argument("run", type=Path, metavar="RUN", help=_RUN_HELP)
    predict.add_argument("paths", type=Path, nargs="+", metavar="PATH", help="images, volumes, or folders to search")
    predict.add_argument("--out", type=Path, required=True, metavar="FILE.csv", help="write the predictions here")
    predict.add_argument("--gradcam", type=Path, metavar="DIR", help="write Grad-CAM overlays here")
    predict.add_argument("--uids", action="store_true", help="add the study, series and instance UIDs of DICOM files")
    predict.add_argument("--masks", type=Path, metavar="DIR", help="write each image's lung mask here")
    predict.add_argument(
        "--per-scan", action="store_true", help="pool the predictions for slices into one row for each scan"
    )
    predict.add_argument(
        "--slices", type=Path, metavar="FILE.csv", help="with rows for scans, write each slice's score here"
    )

    by_help = " `--evaluation.by COLUMN,COLUMN` gives results for subgroups."
    evaluate = add("evaluate", "Score a finished run on another set.", data_help + by_help)
    adapt = add("adapt", "Adapt a model to a new site from some of its labelled images.", data_help)
    for on_another_set in (evaluate, adapt):
        on_another_set.add_argument("run", type=Path, metavar="RUN", help=_RUN_HELP)
        on_another_set.add_argument(
            "--data", type=Path, action="append", required=True, metavar="PATH", help="a set or a sets.yaml; may repeat"
        )
        on_another_set.add_argument("--out", type=Path, required=True, metavar="DIR", help="the output folder")
        on_another_set.add_argument(
            "--map",
            action="append",
            default=[],
            metavar="THEIRS=OURS[,OURS]",
            help="the model's classes for a label of the data; THEIRS= leaves it out; `*` is every other; may repeat",
        )
        on_another_set.add_argument(
            "--other-patients",
            action="store_true",
            help="the set numbers its patients in its own way, so an id that the run also has is someone else",
        )
        on_another_set.add_argument("--wandb", metavar="PROJECT", help="also log to Weights & Biases")
    adapt.add_argument(
        "--ignore-labels", action="store_true", help="only stop flagging such images as unfamiliar, and change no score"
    )
    evaluate.add_argument("--only", choices=["train", "val", "test"], help="score one part of the set's own split")
    evaluate.add_argument(
        "--blank",
        type=float,
        default=0,
        metavar="SHARE",
        help="hide this central fraction of the width and height, to see how much the model uses outside the lungs",
    )

    compare = add("compare", "Set runs side by side, with their paired differences from the first.")
    compare.add_argument("first", type=Path, metavar="RUN", help="a run, or a variant's folder in a study")
    compare.add_argument("others", type=Path, nargs="+", metavar="RUN", help="the runs to compare with it")

    export = add("export", "Write a run's whole model as ONNX, for images of any size.")
    export.add_argument("run", type=Path, metavar="RUN", help=_RUN_HELP)
    export.add_argument("--out", type=Path, required=True, metavar="FILE.onnx", help="the file to write")
    cache = add("cache", "Show where decoded images are kept, and how much room they take.")
    cache.add_argument("--clear", action="store_true", help="delete all that no running job is using")
    cache.add_argument("--folder", type=Path, metavar="DIR", help="the cache's folder, if a run set `data.cache`")

    doctor = add("doctor", "Check devices, driver, ranks, cache, weights and W&B, under a launcher too.")
    doctor.add_argument("recipe", nargs="?", metavar="RECIPE", help="also check that its weights can be loaded")
    doctor.add_argument("--profile", metavar="full|cpu|smoke", help="the recipe's profile")
    doctor.add_argument("--devices", metavar="N", help="how many devices to check; by default all GPUs of this machine")
    doctor.add_argument("--wandb", metavar="PROJECT", help="also check the login")
    doctor.add_argument("--settings", default="{}", help=argparse.SUPPRESS)

    workspace = add("workspace", "Save a view for the team in a W&B project, with the stages of these runs.")
    workspace.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run, a study, or a folder of them")
    workspace.add_argument("--wandb", required=True, metavar="TEAM/PROJECT", help="the project that gets the view")
    workspace.add_argument("--name", default="chestlab", help="the view's name; by default %(default)s")

    for loads in (predict, evaluate, export, adapt):
        loads.add_argument("--trust", action="store_true", help="import the user's classes that the model names")
    for scores in (predict, evaluate):
        scores.add_argument("--devices", type=int, metavar="N", help="GPUs (or CPU threads) on this machine")
    for decides in (predict, evaluate, export):
        decides.add_argument(
            "--rule",
            choices=["most_probable", "threshold"],
            help="the rule that decides `predicted`; by default the run's",
        )
    return parser


def _add_map(parser: argparse.ArgumentParser) -> None:
    summary = "rename a label, or merge several; OLD= leaves it out, and `*` is every other label; may repeat"
    parser.add_argument("--map", action="append", default=[], metavar="OLD=NEW", help=summary)


def _add_run_options(parser: argparse.ArgumentParser, other_help: dict[str, str] | None = None) -> None:
    for option, summary in [
        ("--data", "labelled images: a public set, class folders, a CSV or xlsx manifest, or a sets.yaml"),
        ("--unlabeled", "images for MoCo pretraining, such as LUNA16"),
        ("--pretrain-data", "other labelled images to pretrain on"),
    ]:
        parser.add_argument(option, action="append", metavar="PATH", help=f"{summary}; repeat it for several sets")
    _add_map(parser)
    for option, metavar, summary in [
        ("--corrections", "FILE.csv", "labels to change and images to leave out, as review.html saves them"),
        ("--lungs", "off|crop|mask|auto", "cut each image to its lungs, and with `mask` black out all around them"),
        ("--mask-data", "PATH", "for --lungs: images with masks, or a run with a segmenter; by default the data's own"),
        ("--profile", "full|cpu|smoke", "the recipe's size: for GPUs (the default), for a CPU, or a quick trial"),
        ("--split", "grouped|random", "grouped keeps each patient in one split; random, as in the papers, leaks"),
        ("--level", "image|scan", "what one sample is; by default a scan for volumes and CT series"),
        ("--folds", "N", "score every sample once, out of fold; the model is the ensemble of the folds"),
        ("--leave-out", "COLUMN", "like --folds, with a fold for each site or other value of this column"),
        ("--seed", "N", "the seed of the split and of training"),
        ("--devices", "N", "GPUs (or CPU processes) on this machine"),
        ("--workers", "N", "train this many folds or runs of a study at the same time, one on each device"),
        ("--wandb", "PROJECT", "also log to Weights & Biases"),
    ]:
        parser.add_argument(option, metavar=metavar, help=(other_help or {}).get(option, summary))
    parser.add_argument("--settings", default="{}", help=argparse.SUPPRESS)  # as JSON, for the processes that we start
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the output folder; by default under runs/, named by a hash"
    )
    parser.add_argument(
        "--reuse",
        type=Path,
        action="append",
        default=[],
        metavar="RUN",
        help="reuse the matching stages of a run, a study, or a folder of them",
    )

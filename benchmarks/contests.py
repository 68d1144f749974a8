"""Who is measured at which job."""

from typing import NamedTuple

from benchmarks.processes import RELEASES, Contender


class Contest(NamedTuple):
    """Each ratio is `ours` against one other contender. `ours_again` shows how far noise alone takes a ratio from 1."""

    contenders: dict[str, Contender]
    preparation: Contender | None = None  # run once before the first round
    stays_warm: bool = False  # on one core, whether a process may serve all of its contender's rounds


def _with_releases(function: str, *versions: str) -> dict[str, Contender]:
    return {"ours": Contender(function)} | {version: Contender(function, version) for version in versions or RELEASES}


CONTESTS = {
    "input": Contest(
        {"ours": Contender("ours.loading"), "imagefolder": Contender("plain_torch.loading")}, stays_warm=True
    ),
    "moco": Contest(
        _with_releases("commands.moco")
        | {
            "ours_again": Contender("commands.moco"),
            "compiled": Contender("commands.moco_compiled"),
            "cuda_graphs": Contender("commands.moco_in_cuda_graphs"),
            "bolts": Contender("with_bolts.moco", "bolts"),
            "lightly": Contender("with_lightly.moco", "lightly"),
        },
        stays_warm=True,
    ),
    "loop": Contest(
        {
            "ours": Contender("commands.finetuning"),
            "compiled": Contender("commands.finetuning_compiled"),
            "cuda_graphs": Contender("commands.finetuning_in_cuda_graphs"),
            "timm": Contender("plain_torch.finetuning"),
            "two_ranks": Contender("ours.finetuning", ranks=2),
        },
        stays_warm=True,
    ),
    "elm": Contest(
        _with_releases("elm.ours")
        | {
            "ours_again": Contender("elm.ours"),
            "pyrcn": Contender("elm.pyrcn", "pyrcn"),
            "hpelm": Contender("elm.hpelm", "hpelm"),
        },
        stays_warm=True,
    ),
    "predict": Contest(_with_releases("commands.predicting"), Contender("commands.make_model", "0.1.0")),
    "epochs": Contest(_with_releases("commands.short_epochs", "0.1.0")),
    "workers": Contest({"ours": Contender("commands.two_workers"), "one_worker": Contender("commands.one_worker")}),
    "search": Contest(_with_releases("data.search", "0.3.0"), Contender("data.make_thumbnails")),
    "start": Contest({"ours": Contender("data.starts")}, Contender("data.make_files")),
    "decoding": Contest(_with_releases("data.decoding", "0.3.0"), Contender("data.make_large_files")),
    "robust": Contest(_with_releases("robust.folds", "0.3.0") | {"timm": Contender("robust.plain_folds")}),
    "robust_predict": Contest(
        _with_releases("robust.predicting", "0.3.0") | {"timm": Contender("robust.plain_predicting")}
    ),
}

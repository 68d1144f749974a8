"""The model card, model/README.md, which goes wherever the model does and so holds no path or patient's id."""

import platform
from importlib.metadata import version
from typing import Any

import pandas as pd
import yaml
from huggingface_hub import ModelCardData

from chestlab import __version__
from chestlab.errors import Concern
from chestlab.experiments.metrics.doubts import Doubt, gravest, reach_of
from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.metrics.verdict import FEWEST_IN_SUBGROUP
from chestlab.experiments.model.card import ModelCard
from chestlab.experiments.reporting.brief import brief_of, title_of
from chestlab.experiments.reporting.population import Population
from chestlab.experiments.reporting.presentation import ResultRow, with_interval
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.reporting.rendering import render

MODEL_CARD = "model/README.md"
_LIBRARIES = ("torch", "pytorch-lightning", "timm", "scikit-learn", "numpy")
_WITHOUT_IDS = "Not every image had a patient id, so one patient may be in both the training and the test set."


def model_card(
    card: ModelCard,
    results: AnyResults,
    population: Population,
    methods: str,
    command: str,
    settings: dict[str, Any] | None = None,
) -> bytes:
    """Return the model card, with the metadata that the Hugging Face Hub reads.

    Args:
        card: The model's model.json.
        results: Its results, as `assess` returned them. Only there does the verdict say which sentences are doubts.
        population: The counts of its data.
        methods: The methods paragraph.
        command: The command that made it.
        settings: The run's settings, without paths.
    """
    presentation = PRESENTATIONS[results.kind]
    # A `Concern` may name files and patients, so it is only counted.
    doubts = [one for one in results.verdict if isinstance(one, Doubt)]
    if results.kept_together == "duplicates only" and results.split != "external":
        doubts.append(Doubt.of("data", _WITHOUT_IDS))
    limits: list[str] = [*doubts, reach_of(results)]
    if concerns := sum(isinstance(one, Concern) for one in results.verdict):
        limits.append(f"The report has {concerns} warnings about the data. They may name files, so ask the makers.")
    headings, shortcuts = presentation.headings(results), presentation.baseline_rows(results)
    tables = {"": _table(presentation.all_rows(results), headings)}
    if shortcuts:
        figure = presentation.against_shortcuts
        tables["Shortcut baselines"] = _table(shortcuts, {figure: headings[figure]})
    for title, rows in presentation.subgroups(results).items():
        if large := [row for row in rows if getattr(row.block, "groups", 0) >= FEWEST_IN_SUBGROUP]:
            tables[title] = _table(large, {name: headings[name] for name in presentation.in_subgroups})
    brief = brief_of(results.model_copy(update={"doubt": gravest(doubts, results), "advice": None}))
    libraries = [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in _LIBRARIES)]
    metadata = ModelCardData(
        library_name="chestlab", pipeline_tag="image-classification", tags=["chestlab", "medical", *card.modalities]
    )
    return f"---\n{metadata.to_yaml()}\n---\n\n".encode() + render(
        "model_card.md",
        title=title_of(results),
        card=card,
        results=results,
        brief=brief,
        decision=presentation.decision(card),
        methods=methods,
        members=population.members.drop(index=population.rare, errors="ignore"),
        note=presentation.note(results).replace("`", ""),
        tables=tables,
        fewest=FEWEST_IN_SUBGROUP,
        limits=limits,
        versions=", ".join([f"chestlab {__version__}", *libraries]),
        command=command,
        settings=settings and yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None),
    )


def _table(rows: list[ResultRow], headings: dict[str, str]) -> pd.DataFrame:
    cells = [
        ({"n": block.n} if hasattr(block, "n") else {})
        | {title: with_interval(name, block) for name, title in headings.items()}
        for _, block in rows
    ]
    return pd.DataFrame(cells, [title for title, _ in rows])

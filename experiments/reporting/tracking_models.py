"""Uploading models to W&B as artifacts, from which `wandb:ENTITY/PROJECT/NAME:ALIAS` fetches them again."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import wandb

from chestlab.experiments.config.schema import WandbSettings
from chestlab.experiments.hubs.wandb_models import MODEL_FILES, PREFIX
from chestlab.experiments.reporting.wandb_runs import USED_MODELS
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.stages.step import Step
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.shareable import write_shareable_record, write_shareable_results
from chestlab.experiments.store.trained_on import Seen
from chestlab.terminal import say


def upload_run(run: Any, plan: Plan, folder: RunFolder) -> None:
    """Upload what the settings in `plan` ask for of the finished run in `folder` to the W&B `run`.

    The lineage of the stages is in the metadata, because one W&B run cannot use its own artifacts.
    """
    settings = plan.config.wandb
    steps = [step for step in plan.steps if step.stage.leaves_weights and "models" in settings.upload]
    names = {step: f"{step.stage.kind.replace(':', '.')}-{step.key}" for step in steps}

    def parents(inputs: Iterable[Step]) -> list[str]:
        return [name for step in inputs for name in ([names[step]] if step in names else parents(step.inputs))]

    for step, name in names.items():
        metadata = {"stage": step.name, "inputs": parents(step.inputs)}
        _upload(run, name, metadata, folder.stage(step.name).glob("*.safetensors"))
    upload_model(run, settings, folder, plan.config.product == "classifier", parents(plan.last_steps.values()))


def upload_model(
    run: Any, settings: WandbSettings, folder: RunFolder, has_results: bool, inputs: Sequence[str] = ()
) -> None:
    """Upload a model with the record of its training images, if `settings` ask for it, and print its name.

    Args:
        run: The W&B run.
        settings: Say whether to upload it, under which name, and whether the record may hold thumbnails and ids.
        folder: The folder of a finished run, or of an adapted model.
        has_results: Whether it has a classifier's test predictions, which go along for `compare`.
        inputs: The names of the artifacts of the stages that it is made of.
    """
    if not settings.uploads_model:
        return
    name = settings.artifact or f"model-{run.id}"
    metadata = {"stage": "model", "inputs": list(inputs), USED_MODELS: run.config.get(USED_MODELS, [])}
    with tempfile.TemporaryDirectory() as scratch:
        beside = Path(scratch)
        if "trained_on" in settings.upload:
            Seen.read(folder).write(RunFolder(beside))
        else:
            write_shareable_record(folder, beside)
        if has_results:
            write_shareable_results(folder, beside)
        _upload(run, name, metadata, [*(folder / "model" / file for file in MODEL_FILES), *beside.iterdir()])
    when = "After `wandb sync`, the model is" if run.offline else "The model is"
    say(f"{when} {PREFIX}{run.entity or 'ENTITY'}/{run.project}/{name}:latest")


def _upload(run: Any, name: str, metadata: dict[str, Any], files: Iterable[Path]) -> None:
    artifact = wandb.Artifact(name, type="model", metadata=metadata)
    for file in sorted(files):
        artifact.add_file(str(file), skip_cache=True)
    run.log_artifact(artifact)

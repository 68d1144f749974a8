"""Logging `evaluate` and `adapt` to W&B. Each call is a W&B run of its own, which records the model that it used."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from chestlab.errors import ChestlabError
from chestlab.experiments.config.schema import WandbSettings
from chestlab.experiments.model.card import find_card, holds_segmenter
from chestlab.experiments.reporting.wandb_runs import shielded, wandb_run
from chestlab.experiments.store.folder import RunFolder
from chestlab.storage import read_versioned_json
from chestlab.validation import validate

Command = Literal["evaluate", "adapt"]

_UPLOADS = {"evaluate": ["file_names"], "adapt": ["file_names", "models", "trained_on"]}


def settings_for(command: Command, given: Mapping[str, Any]) -> WandbSettings:
    """Validate the `wandb` settings that were `given` to `command`, before it starts its work.

    Raises:
        ChestlabError: If one is invalid, or asks for an upload that the command does not make.
    """
    settings = validate(WandbSettings, given, "wandb")
    if others := [one for one in settings.upload if one not in _UPLOADS[command]]:
        raise ChestlabError(f"{command} cannot upload {others[0]}, only {', '.join(_UPLOADS[command])}.")
    if settings.artifact and command == "evaluate":
        raise ChestlabError("evaluate makes no model, so it takes no --wandb.artifact.")
    return settings


def log_command(command: Command, settings: WandbSettings, model: Path, out: Path, options: Mapping[str, Any]) -> None:
    """Send the results of a command that has ended. Without a project in `settings`, nothing is sent.

    Args:
        command: Which command it was.
        settings: The W&B settings.
        model: The folder of the model that it was given.
        out: Its output folder.
        options: Its options that name no path, for the config.
    """
    if settings.project is None:
        return
    run_id, folder = secrets.token_hex(5), RunFolder(out)
    recipe = read_versioned_json(find_card(model)).get("recipe") or "model"
    config = {"recipe": recipe, "split.kind": "external"} | {f"{command}.{key}": one for key, one in options.items()}
    name = settings.name or f"{recipe}-{command}-{run_id[:6]}"
    with wandb_run(settings, out, [model], id=run_id, name=name, job_type=command, config=config) as run, shielded():
        if not run:
            return
        from chestlab.experiments.reporting.tracking_models import upload_model
        from chestlab.experiments.reporting.tracking_results import log_overlap, log_scores

        has_results = (folder / "metrics.json").is_file()  # an adaptation without labels has none
        if holds_segmenter(model):
            log_overlap(run, folder)
        elif has_results:
            log_scores(run, folder, settings)
        upload_model(run, settings, folder, has_results)

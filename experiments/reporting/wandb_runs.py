"""Starting and finishing a W&B run. wandb is imported only if a project is set, and no failure of it ends a command."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from chestlab.environment import environment
from chestlab.experiments.config.schema import WandbSettings
from chestlab.experiments.hubs.fetched import address_of
from chestlab.experiments.hubs.wandb_models import PREFIX
from chestlab.experiments.hubs.wandb_session import wandb_session
from chestlab.storage import write_file
from chestlab.terminal import notify

# Left to itself, wandb records the host, arguments, paths, git remote and console, any of which can name a patient.
_PRIVATE: dict[str, Any] = {
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "console": "off",
    "host": "chestlab",
    "program": "chestlab",
    "quiet": True,
}
_PATIENCE_SECONDS: dict[str, Any] = {"init_timeout": 30, "login_timeout": 60, "finish_timeout": 300}
USED_MODELS = "used_models"


@contextmanager
def wandb_run(settings: WandbSettings, folder: Path, used: Iterable[Path] = (), **options: Any) -> Iterator[Any]:
    """Start or resume a W&B run for the duration of the block. A run that the calling program has open is left alone.

    Args:
        settings: The project, and how to log to it.
        folder: The client writes into the `wandb` folder in it.
        used: The models that the work starts from. Those that were fetched from a hub are recorded as lineage.
        **options: Further arguments of `wandb.init`. `id` is required, and `client` has further `wandb.Settings`.

    Yields:
        The W&B run, or None if there is no project, or W&B does not start even offline.
    """
    if settings.project is None:
        yield None
        return
    if addresses := list(dict.fromkeys(filter(None, map(address_of, used)))):
        options["config"] = options.get("config", {}) | {USED_MODELS: addresses}
    run, is_borrowed, exit_code, own = None, False, 1, folder.absolute() / "wandb"
    # By default tables and artifacts wait under the user's home, which may be read-only and is not copied with the run.
    places = {"WANDB_DATA_DIR": str(own), "WANDB_CACHE_DIR": os.environ.get("WANDB_CACHE_DIR") or str(own / "cache")}
    with ExitStack() as held:
        with shielded():
            owns_session = held.enter_context(wandb_session(places))
            run = _open_under(options["id"])
            if is_borrowed := run is not None:
                run.config.update(options.get("config", {}), allow_val_change=True)
            else:
                run = _start(settings, folder, options, owns_session)
            held.enter_context(environment(places))
            for address in addresses:
                if address.startswith(PREFIX) and not run.offline:  # offline, the config is the only record
                    run.use_artifact(address.removeprefix(PREFIX))
        try:
            yield run
            exit_code = 0
        finally:
            if run and not is_borrowed:
                with shielded():
                    run.finish(exit_code)


def lasting_id(folder: Path) -> str:
    """Return the id of the W&B run that sums up `folder`, such as a study's. It is the same after a resume."""
    file = folder / ".wandb_id"
    if not file.is_file():
        write_file(file, secrets.token_hex(5))
    return file.read_text()


def is_offline(settings: WandbSettings) -> bool:
    """Return whether `settings` or `WANDB_MODE` ask for offline logging."""
    return settings.offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun")


@contextmanager
def shielded() -> Iterator[None]:
    """Turn a failure of W&B within the block into a note."""
    try:
        yield
    except Exception as error:
        _report_once(str(error))


def _open_under(run_id: str) -> Any:
    """Return the calling program's run if it has this id, as it does in a sweep whose agent calls a function."""
    import wandb

    return wandb.run if wandb.run and wandb.run.id == run_id else None


def _start(settings: WandbSettings, folder: Path, options: dict[str, Any], owns_session: bool) -> Any:
    import wandb

    timeouts: dict[str, Any] = {
        name: os.environ.get(f"WANDB_{name.upper()}", limit) for name, limit in _PATIENCE_SECONDS.items()
    }
    options = options | settings.model_dump(include={"project", "entity", "group"})
    client = wandb.Settings(**_PRIVATE, **timeouts, **options.pop("client", {}))
    options |= {"tags": settings.tags or None, "dir": folder, "settings": client}
    options["reinit"] = "create_new"  # by default, `init` would hand back a run that the calling program has open
    if not is_offline(settings):
        try:
            return wandb.init(**options, resume="allow")
        except Exception as error:
            notify(f"W&B cannot be used online ({error}). Logging to {folder / 'wandb'}, for `wandb sync` later.")
        # wandb's service still holds the id of the failed start, and restarting it would end the caller's runs.
        if owns_session:
            wandb.teardown()
        else:
            options["id"] += "-offline"
    return wandb.init(**options, mode="offline")


@cache
def _report_once(cause: str) -> None:
    notify(f"W&B failed ({cause}). The run goes on, and its local logs are complete.")

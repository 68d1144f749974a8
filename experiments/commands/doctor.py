"""`chestlab doctor`, which checks a machine or job for what a run needs, so that problems show before a long wait."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import huggingface_hub as hub
import timm
import torch
import torch.distributed as dist
from filelock import FileLock

from chestlab import __version__
from chestlab.cores import usable_cores
from chestlab.datamodules.cache.decoding import cache_folder
from chestlab.errors import ChestlabError, some_of
from chestlab.experiments.config.nesting import flatten
from chestlab.experiments.config.schema import RunConfig, WandbSettings
from chestlab.experiments.distributed.cluster import Cluster, join_cluster
from chestlab.experiments.distributed.gpus import gpu_fault, listed_gpus
from chestlab.experiments.distributed.launch import launched_processes, relaunch
from chestlab.experiments.model.first_weights import weights_file
from chestlab.experiments.reporting.tracking import check_login
from chestlab.experiments.reporting.wandb_runs import is_offline
from chestlab.lightning_modules.networks.sources import RANET, TIMM_HUB, TRANSFORMERS, local_folder, users_class
from chestlab.lightning_modules.networks.trunks import TINY
from chestlab.terminal import say

_JOIN_SECONDS = 30
_ANSWER_SECONDS = 5
_LEAST_FREE_GB = 2
_STYLES = {"ok": None, "note": "yellow", "FAILED": "bold red"}

Status = Literal["ok", "note", "FAILED"]


class _Outcome(NamedTuple):
    """The outcome of one check on one rank."""

    check: str
    status: Status
    text: str


def run_doctor(config: RunConfig, needs_weights: bool, command: list[str]) -> None:
    """Check versions, driver, devices, communication between ranks, cache, weights and W&B, and print the results.

    Args:
        config: The settings of the run to check for.
        needs_weights: Whether unavailable weights count as a failure, as opposed to a note.
        command: The command line that starts this check again, once for each device.

    Raises:
        ChestlabError: If a check fails.
    """
    hardware = config.hardware
    fault = None if hardware.accelerator == "cpu" else gpu_fault()
    on_gpus = hardware.accelerator != "cpu" and not fault and torch.cuda.is_available()
    devices = hardware.devices if hardware.devices > 1 or not on_gpus else torch.cuda.device_count()
    if launched_processes() is None and devices > 1 and not fault:
        relaunch(devices, command)
        return
    outcomes = [_versions(), _driver(fault)]
    try:
        with join_cluster(hardware.accelerator, _JOIN_SECONDS) as cluster:
            outcomes += [_device(cluster, hardware.precision), _collective(cluster), _cache(config.data.cache)]
            by_rank = cluster.gather(outcomes)
            outcomes = cluster.on_leader(lambda: _report(by_rank, config, needs_weights))
            if failed := _failed(outcomes):
                cluster.fail(failed)
    except ChestlabError as error:
        if len(outcomes) > 2:
            raise
        cause = "None can be used until the driver's check passes." if fault else str(error)
        outcomes += [_Outcome("devices", "FAILED", cause), _cache(config.data.cache)]
        _report([outcomes], config, needs_weights)
        raise ChestlabError(fault or cause) from None


def _report(by_rank: list[list[_Outcome]], config: RunConfig, needs_weights: bool) -> list[_Outcome]:
    """Print the outcomes, with one line for ranks that agree.

    Weights and W&B are checked here, as only rank 0 uses them.
    """
    outcomes = list[_Outcome]()
    for of_one_check in zip(*by_rank, strict=True):
        for outcome in dict.fromkeys(of_one_check):
            ranks = [str(rank) for rank, other in enumerate(of_one_check) if other == outcome]
            where = f"Rank {some_of(ranks)}: " if len(ranks) < len(by_rank) else ""
            outcomes.append(outcome._replace(text=where + outcome.text))
    outcomes += [*_weights(config, "FAILED" if needs_weights else "note"), _wandb(config.wandb)]
    for check, status, text in outcomes:
        say(f"{status:<7}{check:<11}{text}", _STYLES[status])
    return outcomes


def _failed(outcomes: list[_Outcome]) -> ChestlabError | None:
    checks = dict.fromkeys(outcome.check for outcome in outcomes if outcome.status == "FAILED")
    return ChestlabError(f"These checks failed: {', '.join(checks)}.") if checks else None


def _versions() -> _Outcome:
    libraries = (f"{name} {version(name)}" for name in ("pytorch-lightning", "timm", "wandb"))
    return _Outcome("versions", "ok", ", ".join([f"chestlab {__version__}", f"torch {torch.__version__}", *libraries]))


def _driver(fault: str | None) -> _Outcome:
    if fault:
        return _Outcome("driver", "FAILED", fault)
    if gpus := listed_gpus():
        return _Outcome("driver", "ok", f"NVIDIA {gpus[0].driver}, and torch is built for CUDA {torch.version.cuda}")
    return _Outcome("driver", "ok", "nvidia-smi lists no GPU")


def _device(cluster: Cluster, wanted: str) -> _Outcome:
    """One training step of a convolution, which loads the kernels that a run needs."""
    device, precision = cluster.device, cluster.precision(wanted)
    dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(precision)
    try:
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = torch.nn.Conv2d(3, 8, 3).to(device)(torch.ones(2, 3, 16, 16, device=device)).float().mean()
        loss.backward()
        loss.item()
    except RuntimeError as error:
        return _Outcome("devices", "FAILED", f"A convolution fails on {device}: {str(error).splitlines()[0]}")
    use = f"training in {precision}; usable cores {usable_cores()}, threads {torch.get_num_threads()}"
    if device.type == "cpu":
        return _Outcome("devices", "note", f"The CPU, which suits --profile cpu; {use}")
    if device.type == "mps":
        return _Outcome("devices", "ok", f"Apple's GPU; {use}")
    free, total = torch.cuda.mem_get_info(device)
    name = torch.cuda.get_device_name(device)
    return _Outcome("devices", "ok", f"{name}, {free / 1e9:.0f} of {total / 1e9:.0f} GB free; {use}")


def _collective(cluster: Cluster) -> _Outcome:
    if cluster.size == 1:
        return _Outcome("collective", "ok", "One process. Add --devices N or a launcher to check several")
    values = torch.full((4_000_000,), cluster.rank + 1.0, device=cluster.device)
    try:
        dist.all_reduce(values[:1].clone())  # the first one opens the connections
        started = time.perf_counter()
        dist.all_reduce(values)
        is_right = bool((values == cluster.size * (cluster.size + 1) / 2).all())
    except RuntimeError as error:
        return _Outcome("collective", "FAILED", str(error).splitlines()[0])
    seconds = max(cluster.gather(time.perf_counter() - started))
    text = f"{cluster.size} ranks summed 16 MB over {dist.get_backend()} in {seconds * 1000:.0f} ms"
    if not is_right:
        return _Outcome("collective", "FAILED", f"{text}, to a wrong result")
    return _Outcome("collective", "ok", f"{text}; gloo uses {cluster.interface or 'the address of the host name'}")


def _cache(chosen: Path | None) -> _Outcome:
    folder = cache_folder(chosen)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as trial, FileLock(Path(trial, "lock"), timeout=_ANSWER_SECONDS):
            free = shutil.disk_usage(folder).free / 1e9
    except (OSError, NotImplementedError) as error:
        return _Outcome("cache", "FAILED", f"{folder} cannot be written and locked ({error}). Set CHESTLAB_CACHE.")
    return _Outcome("cache", "ok" if free >= _LEAST_FREE_GB else "note", f"{folder} is writable, {free:.0f} GB free")


def _weights(config: RunConfig, if_missing: Status) -> Iterator[_Outcome]:
    for path in config.checkpoints:
        try:
            yield _Outcome("weights", "ok", str(weights_file(path)))
        except ChestlabError as error:
            yield _Outcome("weights", "FAILED", str(error))
    network = config.network
    names = [name for name, checkpoint in zip(network.backbones, network.checkpoints, strict=True) if not checkpoint]
    for key, value in flatten(config.model_dump(include={"stages"})).items():
        if key.endswith(".backbone"):
            names.append(value)
        elif key.endswith(".backbones"):
            names += value
    published = (name for name in names if isinstance(name, str) and not users_class(name) and not local_folder(name))
    wanted = dict.fromkeys(
        name.removeprefix(RANET) for name in published if network.pretrained and config.product != "segmenter"
    )
    yield from (_published(name, if_missing) for name in wanted if name not in TINY)
    if not wanted and not config.checkpoints:
        yield _Outcome("weights", "ok", "No download is needed")


def _published(name: str, if_missing: Status) -> _Outcome:
    repository = name.partition(":")[2] if name.startswith((*TIMM_HUB, TRANSFORMERS)) else _timm_repository(name)
    if not repository:
        return _Outcome("weights", if_missing, f"timm knows no weights for {name} on the Hugging Face hub")
    repository, _, revision = repository.partition("@")
    files = ("model.safetensors", "pytorch_model.bin")
    if any(isinstance(hub.try_to_load_from_cache(repository, one, revision=revision or None), str) for one in files):
        return _Outcome("weights", "ok", f"{repository} is in {hub.constants.HF_HUB_CACHE}")
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, "config.json"), timeout=_ANSWER_SECONDS)
    except Exception as error:  # the hub's client raises those of whichever HTTP library it is built on
        advice = "Run once where it can be, with the same HF_HOME, or give --network.checkpoint."
        cause = type(error).__name__
        return _Outcome("weights", if_missing, f"{repository} is not here and cannot be fetched ({cause}). {advice}")
    return _Outcome("weights", "ok", f"{repository} is not here yet, and the hub answers")


def _timm_repository(name: str) -> str | None:
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        return None
    return config.hf_hub_id if config else None


def _wandb(settings: WandbSettings) -> _Outcome:
    if settings.project is None:
        return _Outcome("W&B", "ok", "Off. Add --wandb PROJECT to check the login")
    if is_offline(settings) or os.environ.get("WANDB_MODE") == "disabled":
        return _Outcome("W&B", "ok", "Offline: runs record into their folders")
    if cause := check_login(2 * _ANSWER_SECONDS):
        return _Outcome("W&B", "note", f"Runs would log offline, for `wandb sync` later: {cause}")
    return _Outcome("W&B", "ok", "The server accepts the login")

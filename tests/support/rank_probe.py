"""Run under torchrun by test_ranks.py. Each rank saves what it saw."""

import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from torch.distributed.distributed_c10d import _set_pg_timeout

from chestlab.datamodules import Preprocessing
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.loading.batches import BatchDataModule
from chestlab.experiments.distributed.cluster import join_cluster
from chestlab.experiments.model.executor import Executor
from chestlab.experiments.model.framing import framed
from chestlab.experiments.training.callbacks import StopOnNonFiniteLoss, TimeLimit
from chestlab.experiments.training.trainer import create_trainer
from chestlab.lightning_modules import Classifier, Network
from chestlab.lightning_modules.losses import findings_cross_entropy
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.lightning_modules.networks.lung_view import Framing, LungView
from tests.lightning_modules.test_moco import moco, numbered, watch_batch_norm
from tests.lightning_modules.training import snapshot, tiny
from tests.support.host_waits import HostWaits


def waits_in_13_steps(module, batch, out, cluster):
    waits = HostWaits()
    callbacks = [waits, StopOnNonFiniteLoss("stage", cluster), TimeLimit(3600)]
    with waits:
        fit = create_trainer(cluster, out, callbacks, max_epochs=1, limit_val_batches=0, enable_checkpointing=False)
        fit.fit(module, torch.utils.data.DataLoader([batch] * 13, batch_size=None, generator=torch.Generator()))
    return dict(waits.by_step)


def framing_on(cluster, images):
    """How many images each rank frames, and the lungs that this one ends with."""
    torch.manual_seed(0)
    view, counts = LungView(LungFinder(32), Framing(mode="mask", standardise=False, size=32)), []
    view.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    lungs = framed(view, images, cluster).images.pixels(slice(None))
    return cluster.gather(sum(counts)), torch.tensor(lungs)


def probe(data, out, cluster):
    def trainer():
        return create_trainer(cluster, out, max_epochs=1)

    images, seen = load_images(find_samples(data), Preprocessing(image_size=32)), {}
    for count in (203, 2):
        part, network = images.where(images.rows.index < count), Network([tiny()], 2)
        batches = BatchDataModule({"val": part}, images.classes, batch_size=16)
        seen[f"scores of {count}"] = trainer().validate(Classifier(network), batches, verbose=False)[0]
        (logits,) = Executor(cluster).apply(network, lambda network, batch: [network(batch)], part)
        seen[f"logits of {count}"] = torch.tensor(logits)

    module = moco(queue_size=10)
    seen["subsets"] = watch_batch_norm(module)
    steps = [
        numbered([start + 4 * cluster.rank + i for i in range(4)]) for start in (0, 4 * cluster.size, 8 * cluster.size)
    ]
    fit = trainer()
    fit.fit(module, torch.utils.data.DataLoader(steps, batch_size=None))
    seen["queue"] = snapshot(module.queue)
    seen["moco"] = {name: parameter.detach().cpu() for name, parameter in module.named_parameters()}
    seen["subsets"] = {name: [sorted(one) for one in subsets] for name, subsets in seen["subsets"].items()}

    network = Network([tiny("mobilenetv3_small_050"), tiny("ranet:tiny_resnet")], 2, squeeze_excite=True)
    few = images.where(images.rows.index % 6 == 0)
    trainer().fit(Classifier(network), BatchDataModule({"train": few, "val": few}, images.classes, batch_size=4))
    seen["classifier"] = snapshot(network)

    if cluster.size == 2:
        batch, loss = (
            numbered([4 * cluster.rank + i for i in range(4)]),
            partial(findings_cross_entropy, weights=[2, 3]),
        )
        findings = Classifier(Network([tiny()], 2), loss=loss), batch._replace(label=torch.eye(4, 2).long())
        seen["waits"] = [waits_in_13_steps(*one, out, cluster) for one in [(moco(), batch), findings]]
        seen["framed by each rank"], seen["lungs"] = framing_on(cluster, images)
        compiled = moco(queue_size=10)
        compiled.compile_step(backend="eager", fullgraph=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            trainer().fit(compiled, torch.utils.data.DataLoader(steps, batch_size=None))
        seen["compiled queue"] = snapshot(compiled.queue)

    if cluster.size > 1:
        cluster.gather("ready")
        _set_pg_timeout(timedelta(seconds=1))
    seen["after a long wait"] = cluster.on_leader(lambda: time.sleep(3 * (cluster.size > 1)) or "done")
    torch.save(seen, out / f"{cluster.size}-{cluster.rank}.pt")


if __name__ == "__main__":
    with join_cluster(sys.argv[3]) as cluster:
        probe(Path(sys.argv[1]), Path(sys.argv[2]), cluster)

"""Each training step is one graph, which is compiled once. The backend only counts, so no kernels are built."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from chestlab.datamodules import Batch
from chestlab.lightning_modules import Classifier, Network, Regressor
from chestlab.lightning_modules.losses import findings_cross_entropy
from tests.lightning_modules.training import plain_trainer, tiny
from tests.support.chests import write_sets_with_own_labels
from tests.support.running import smoke, succeed

pytestmark = pytest.mark.slow


@pytest.fixture
def graphs(monkeypatch):
    found, compile = [], torch.compile

    def count(graph, inputs):
        found.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda step, mode=None: compile(step, backend=count, fullgraph=True))
    yield found
    torch.compiler.reset()


@pytest.mark.parametrize("recipe", ["tsrnet", "hierarchical", "pretrain"])
def test_each_stage_of_a_recipe_compiles_one_graph_for_all_its_epochs(recipe, graphs, ct, xray, tmp_path):
    data, options = ct if recipe == "tsrnet" else xray, []
    if recipe == "pretrain":  # a segmenter, MoCo on a transformer, and several tasks with lesions on some patches
        data, loose = write_sets_with_own_labels(tmp_path / "sets")
        options = ["--unlabeled", loose, "--stages.lungs.steps", 15]
    succeed(*smoke(recipe, data, tmp_path / "run", "--hardware.compile", *options))
    assert len(graphs) == len(list(tmp_path.glob("run/stages/*/history.csv"))) > 1


@pytest.mark.parametrize("target", ["findings", "number", "scans"])
def test_the_step_of_each_other_target_is_one_graph(target, graphs):
    images, label = torch.rand(4, 1, 32, 32), torch.arange(4) % 2
    if target == "findings":
        module = Classifier(Network([tiny()], 2), loss=partial(findings_cross_entropy, weights=[2.0, 3.0]))
        label = torch.eye(4, 2).long()
    elif target == "number":
        module, label = Regressor(Network([tiny()], 1)), label.float()
    else:
        module, images = Classifier(Network([tiny()], 2, pooling="attention")), torch.rand(4, 3, 1, 32, 32)
    batch = Batch(images, label, torch.arange(4), torch.arange(4))
    smaller = Batch(*(one[:3] for one in batch[:4]))
    module.compile_step()
    loaders = (DataLoader(batches, batch_size=None) for batches in ([batch, batch], [batch, smaller]))
    plain_trainer(max_epochs=2).fit(module, *loaders)
    assert len(graphs) == 1

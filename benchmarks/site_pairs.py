"""How well a head that is fitted at one hospital ranks the images of another, with and without pretraining.

    python -m benchmarks.site_pairs sets.yaml runs/small runs/large-0,runs/large-1 --mask-data runs/lungs

The sets must share two classes. The features and head are those of `robust`, with its own backbone and with each given
run. Runs that are joined by commas, such as the seeds of one pretraining, are averaged. A control has the blocks and
the penalty that come with the first run, but not its weights.
Images that the segmenter or any of the runs saw are left out, so all backbones are scored on the same ones.
"""

import argparse
from itertools import chain, permutations
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.sets import find_sets
from chestlab.datamodules.splits.groups import find_groups
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.model.first_weights import first_network
from chestlab.experiments.model.stored_segmenter import stored_finder
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.trained_on import Seen
from chestlab.heads.pipeline import build_head
from chestlab.lightning_modules.networks.lung_view import Framing, LungView

RESAMPLES = 300
BASELINE = "no pretraining"


def unseen_images(data, preprocessing, runs):
    images = load_images(find_sets(data), preprocessing)
    groups = find_groups(images).names
    seen = np.any([Seen.read(RunFolder(run)).images_in(images, groups) for run in runs], axis=0)
    return images.assign(group=groups, truth=images.rows["label"] == images.classes[1]).where(~seen)


def robust(masks, network, head=None):
    changes = {"network": network, "data": {"masks": masks}, "lungs": "mask", "stages": {"head": head or {}}}
    return load_config("robust", changes)


def columns(groups, masks):
    """Return the settings behind each column of the table, with one config for each seed."""
    pretrained = {runs[0].name: [robust(masks, {"checkpoint": run}) for run in runs] for runs in groups}
    first = next(iter(pretrained.values()))[0]
    control = robust(masks, {"blocks": first.network.blocks}, {"alpha": first.stages["head"].alpha})
    return {BASELINE: [robust(masks, {})], "control": [control], **pretrained}


def scores_by_pair(config, images):
    """Return for each (fitted, scored) pair of sites the head's score of every image."""
    masks, size = config.data.masks, config.data.image_size
    view = LungView(stored_finder(masks), Framing(mode="mask", standardise=False, size=size))
    store = FeatureStore(Cluster(torch.device("cuda" if torch.cuda.is_available() else "cpu")))
    features = store.features(first_network(config.network, size, [], [0]), False, images, view)
    rows, scores = images.rows, {}
    for fitted, scored in permutations(sorted(set(rows["source"])), 2):
        here = rows["source"] == fitted
        head = build_head(config.stages["head"], 0).fit(features[here], rows["truth"][here])
        scores[fitted, scored] = head.decision_function(features)
    return scores


def aucs(rows, scores, weights):
    at = {site: (rows["source"] == site).to_numpy() for site in set(rows["source"])}
    return {
        f"{fitted} to {site}": roc_auc_score(rows["truth"][at[site]], score[at[site]], sample_weight=weights[at[site]])
        for (fitted, site), score in scores.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=lambda names: list(map(Path, names.split(","))), nargs="+", help="of `pretrain`")
    parser.add_argument("--mask-data", type=Path, required=True, help="a run with a segmenter")
    arguments = parser.parse_args()
    configs = columns(arguments.runs, arguments.mask_data)
    every_run = [arguments.mask_data, *chain(*arguments.runs)]
    images = unseen_images(arguments.data, configs[BASELINE][0].preprocessing, every_run)
    rows, group = images.rows, pd.factorize(images.rows["group"])[0]
    # The same draws of whole groups for every backbone, so that their differences are paired.
    weights = np.random.default_rng(0).exponential(size=(RESAMPLES, group.max() + 1))[:, group]
    table, draws = {}, {}
    for name, of_seeds in configs.items():
        seeds = [scores_by_pair(config, images) for config in of_seeds]
        draws[name] = np.array([np.mean([list(aucs(rows, seed, one).values()) for seed in seeds]) for one in weights])
        each = pd.DataFrame([aucs(rows, seed, np.ones(len(rows))) for seed in seeds])
        means = each.mean(axis=1)
        figures = {**each.mean(), "mean": means.mean(), "worst seed": means.min(), "best seed": means.max()}
        for title, values in {"mean": draws[name], "gain": draws[name] - draws[BASELINE]}.items():
            figures[f"{title}, low"], figures[f"{title}, high"] = np.quantile(values, [0.025, 0.975])
        table[name] = figures
    print(pd.crosstab(rows["source"], rows["label"]), pd.DataFrame(table).round(3), sep="\n\n")


if __name__ == "__main__":
    main()

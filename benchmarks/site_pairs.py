"""How well a head that is fitted at one hospital ranks the images of another, with and without pretraining.

    python -m benchmarks.site_pairs sets.yaml runs/pretrain --mask-data runs/lungs

The sets must share two classes. The features are those of `robust`, from its own backbone and from each given run.
Images that the segmenter or any of the runs saw are left out, so all backbones are scored on the same ones.
"""

import argparse
from itertools import permutations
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

RESAMPLES = 500


def unseen_images(data, preprocessing, runs):
    images = load_images(find_sets(data), preprocessing)
    groups = find_groups(images).names
    seen = np.any([Seen.read(RunFolder(run)).images_in(images, groups) for run in runs], axis=0)
    return images.assign(group=groups).where(~seen)


def scores_by_pair(checkpoint, masks, data, runs):
    """Return the rows, and for each (fitted, scored) pair of sites the head's score of every image."""
    config = load_config("robust", {"network": {"checkpoint": checkpoint}, "data": {"masks": masks}, "lungs": "mask"})
    images, size = unseen_images(data, config.preprocessing, runs), config.data.image_size
    view = LungView(stored_finder(masks), Framing(mode="mask", standardise=False, size=size))
    store = FeatureStore(Cluster(torch.device("cuda" if torch.cuda.is_available() else "cpu")))
    features = store.features(first_network(config.network, size, [], [0]), False, images, view)
    rows, scores = images.rows.assign(truth=images.rows["label"] == images.classes[1]), {}
    for fitted, scored in permutations(sorted(set(rows["source"])), 2):
        here = rows["source"] == fitted
        head = build_head(config.stages["head"], 0).fit(features[here], rows["truth"][here])
        scores[fitted, scored] = head.decision_function(features)
    return rows, scores


def aucs(rows, scores, weights):
    at = {site: (rows["source"] == site).to_numpy() for site in set(rows["source"])}
    return {
        f"{fitted} to {site}": roc_auc_score(rows["truth"][at[site]], score[at[site]], sample_weight=weights[at[site]])
        for (fitted, site), score in scores.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="*", help="of `pretrain`")
    parser.add_argument("--mask-data", type=Path, required=True, help="a run with a segmenter")
    arguments = parser.parse_args()
    table, draws = {}, {}
    for run in [None, *arguments.runs]:
        rows, scores = scores_by_pair(run, arguments.mask_data, arguments.data, [arguments.mask_data, *arguments.runs])
        group, random = pd.factorize(rows["group"])[0], np.random.default_rng(0)
        # The same draws of whole groups for every backbone, so that their differences are paired.
        weights = random.exponential(size=(RESAMPLES, group.max() + 1))[:, group]
        name = run.name if run else "no pretraining"
        draws[name] = np.array([np.mean(list(aucs(rows, scores, one).values())) for one in weights])
        figures = aucs(rows, scores, np.ones(len(rows)))
        figures["mean"] = np.mean(list(figures.values()))
        for title, values in {"mean": draws[name], "gain": draws[name] - draws["no pretraining"]}.items():
            figures[f"{title}, low"], figures[f"{title}, high"] = np.quantile(values, [0.025, 0.975])
        table[name] = figures
    print(pd.crosstab(rows["source"], rows["label"]), pd.DataFrame(table).round(3), sep="\n\n")


if __name__ == "__main__":
    main()

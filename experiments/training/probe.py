"""Monitoring pretraining with a linear probe: logistic regression on the backbone's features at held-out sites."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from pytorch_lightning import Callback, LightningModule, Trainer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from chestlab.terminal import say

PROBE_FIGURES = ("across_sites", "within_site")
_FOLDS, _INVERSE_PENALTY = 3, 0.01
_FEWEST_GROUPS = 3  # of a class; an AUC of fewer patients is mostly 0 or 1 by chance


class SiteProbe(Callback):
    """After each epoch, logs `probe/<figure>_auc` for each of `probe_scores`, and its gain since the stage began.

    Args:
        rows: As for `probe_scores`.
        features: Gives the current features of those images. All ranks call it together.
    """

    def __init__(self, rows: pd.DataFrame, features: Callable[[], np.ndarray]) -> None:
        self._rows, self._features = rows, features
        self._at_start: dict[str, float] | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._at_start is None:
            self._at_start = probe_scores(self._features(), self._rows)
            listed = "  ".join(f"probe/{name}_auc {auc:.3f}" for name, auc in self._at_start.items())
            say(f"  before training  {listed}" if listed else "  Too few patients are held out for a probe.")

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not np.isfinite(features := self._features()).all():  # another callback reports the divergence
            return
        for name, auc in probe_scores(features, self._rows).items():
            gain = auc - (self._at_start or {})[name]
            module.log_dict({f"probe/{name}_auc": auc, f"probe/{name}_gain": gain}, sync_dist=True)

    def state_dict(self) -> dict[str, Any]:
        return {"at_start": self._at_start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._at_start = state["at_start"]


def probe_scores(features: np.ndarray, rows: pd.DataFrame) -> dict[str, float]:
    """Score logistic regression at each held-out site.

    Args:
        features: (images, features).
        rows: A row for each image, with its `label`, `group`, site (`source`) and whether that is `held_out`.

    Returns:
        Mean AUCs, of which an undefined one is missing. For `across_sites` the regression is fitted at each other
        site in turn. For `within_site` it is fitted at the site itself, over three folds of whole groups.
    """
    sites = rows["source"].to_numpy()
    fold = pd.factorize(rows["group"])[0] % _FOLDS
    aucs: dict[str, list[float]] = {name: [] for name in PROBE_FIGURES}
    for site in rows["source"][rows["held_out"]].unique():
        here = sites == site
        for other in set(sites) - {site}:
            aucs["across_sites"] += _aucs(features, rows, sites == other, here)
        for number in range(_FOLDS):
            aucs["within_site"] += _aucs(features, rows, here & (fold != number), here & (fold == number))
    return {name: float(np.mean(sorted(values))) for name, values in aucs.items() if values}


def _aucs(features: np.ndarray, rows: pd.DataFrame, fitted: np.ndarray, scored: np.ndarray) -> list[float]:
    """One AUC, or none if the two parts do not share two classes."""
    in_fitted, in_scored = (rows[part].groupby("label")["group"].nunique() for part in (fitted, scored))
    shared = sorted(
        label for label, count in in_fitted.items() if min(count, in_scored.get(label, 0)) >= _FEWEST_GROUPS
    )
    labels = rows["label"].to_numpy()
    if len(shared) < 2:
        return []
    fitted, scored = (part & np.isin(labels, shared) for part in (fitted, scored))
    regression = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced", max_iter=300)
    probabilities = make_pipeline(StandardScaler(), regression).fit(features[fitted], labels[fitted]).predict_proba
    return [float(roc_auc_score(labels[scored, None] == np.array(shared, object), probabilities(features[scored])))]

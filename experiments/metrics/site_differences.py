"""Paired differences where each site was left out in turn.

The interval of `paired_difference` then covers how the difference varies from site to site, so it speaks for a new
site. A few sites say almost nothing about that, even where the difference at these very sites is beyond doubt.
"""

from typing import NamedTuple

from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.results import Difference


class SiteDifferences(NamedTuple):
    """Differences by figure, whose intervals cover the choice of patients but not the choice of sites."""

    together: dict[str, Difference | None]
    by_site: dict[str, dict[str, Difference | None]]


def site_differences(first: BasePredictions, second: BasePredictions) -> SiteDifferences | None:
    """Return `second` minus `first` at all tested sites and at each one, or None unless sites were left out."""
    if first.left_out is None:
        return None
    first, second = first.but(fold=None), second.but(fold=None)
    before, after = first.by_left_out_site(), second.by_left_out_site()
    by_site = {site: before[site].difference_to(after[site]) for site in before}
    return SiteDifferences(first.difference_to(second), by_site)


def has_too_few_sites(for_new_site: Difference | None, at_these_sites: Difference | None) -> bool:
    """Return whether the difference `at_these_sites` is clear while the one `for_new_site` is not."""
    if for_new_site is None or at_these_sites is None:
        return False
    return at_these_sites.is_clear and not for_new_site.is_clear

"""Means with their 95 % intervals."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from scipy.special import ndtri, stdtrit

QUANTILE = 0.975

MIN_UNANIMOUS = 6
"""The fewest equal values that pass a sign test, and so may stand without any spread."""


@dataclass(frozen=True)
class Observation:
    """One problem's value."""

    value: float
    weight: float = 1.0
    stratum: str | None = None
    """Each stratum counts equally in the mean, whatever its size."""
    cluster: str | None = None
    """Observations of one cluster are not independent, and count as one in the interval."""


@dataclass(frozen=True)
class Estimate:
    """A mean, and its interval unless there were too few observations for one."""

    value: float
    interval: tuple[float, float] | None

    def within(self, low: float, high: float) -> "Estimate":
        """The same, with its interval cut to the values that are possible."""
        ends = self.interval
        return Estimate(self.value, ends and (max(ends[0], low), min(ends[1], high)))


def estimate(
    observations: Sequence[Observation], extremes: tuple[float, float] | None = None
) -> Estimate:
    """The mean over strata of their weighted means, with Welch's t interval.

    Args:
        observations: At least one.
        extremes: For right-or-wrong data, (0, 1), and for differences of such data, (-1, 1).
            These often agree throughout, which would make the interval a point, so it is taken
            with a few made-up observations of each extreme, as Agresti and Coull do.
    """
    strata = _stratify(observations)
    value = fmean(stratum.mean for stratum in strata)
    covariance = _covariance_between(strata)
    if extremes:
        low, high = extremes
        made_up = 2 / (high - low) / len(strata)
        means, variances = np.array([s.padded_moments(extremes, made_up) for s in strata]).T
        margin = ndtri(QUANTILE) * math.sqrt(variances.sum() + covariance) / len(strata)
        lower, upper = float(means.mean() - margin), float(means.mean() + margin)
        return Estimate(value, (max(low, min(lower, value)), min(high, max(upper, value))))

    sizes = np.array([len(stratum.clusters) for stratum in strata])
    if sizes.min() < 2:
        return Estimate(value, None)
    if not any(np.ptp(stratum.values) for stratum in strata):
        return Estimate(value, (value, value) if sizes.sum() >= MIN_UNANIMOUS else None)
    variances = sizes / (sizes - 1) * [(stratum.residuals**2).sum() for stratum in strata]
    degrees = 1 / ((variances / variances.sum()) ** 2 / (sizes - 1)).sum()
    error = math.sqrt(variances.sum() + covariance) / len(strata)
    margin = float(stdtrit(degrees, QUANTILE) * error)
    return Estimate(value, (value - margin, value + margin))


def ratio(above: Sequence[Observation], below: Sequence[Observation]) -> Estimate | None:
    """The ratio of two paired means, with its interval by the delta method.

    There is none unless the mean below is measurably above zero.
    """
    base = estimate(below)
    if not base.interval or base.interval[0] <= 0:
        return None
    value = estimate(above).value / base.value
    linearised = [
        replace(top, value=value + (top.value - value * bottom.value) / base.value)
        for top, bottom in zip(above, below, strict=True)
    ]
    return Estimate(value, estimate(linearised).interval)


@dataclass(frozen=True)
class _Stratum:
    """The clusters of one stratum, with the mean value and the total weight of each."""

    clusters: list[str | int]
    values: np.ndarray
    weights: np.ndarray

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))

    @property
    def residuals(self) -> np.ndarray:
        """How far each cluster pulls the mean."""
        return np.asarray(self.weights / self.weights.sum() * (self.values - self.mean))

    def padded_moments(self, extremes: tuple[float, float], made_up: float) -> tuple[float, float]:
        """The mean and its variance, with ``made_up`` observations added at each extreme."""
        # Scaled like this, the weights add up to the effective number of clusters.
        counts = self.weights * self.weights.sum() / (self.weights**2).sum()
        values, counts = np.append(self.values, extremes), np.append(counts, [made_up, made_up])
        mean = np.average(values, weights=counts)
        return float(mean), float(np.average((values - mean) ** 2, weights=counts) / counts.sum())


def _stratify(observations: Sequence[Observation]) -> list[_Stratum]:
    sums: dict[str | None, dict[str | int, np.ndarray]] = defaultdict(dict)
    for index, seen in enumerate(observations):
        total = sums[seen.stratum].setdefault(seen.cluster or index, np.zeros(2))
        total += seen.weight * seen.value, seen.weight
    strata = []
    for clusters in sums.values():
        weighted, weights = np.array(list(clusters.values())).T
        strata.append(_Stratum(list(clusters), weighted / weights, weights))
    return strata


def _covariance_between(strata: Sequence[_Stratum]) -> float:
    """What clusters that span strata add to the variance. They may never narrow an interval."""
    pulls = defaultdict(list)
    for stratum in strata:
        for cluster, residual in zip(stratum.clusters, stratum.residuals, strict=True):
            pulls[cluster].append(float(residual))
    return max(0.0, sum(sum(pull) ** 2 - sum(r**2 for r in pull) for pull in pulls.values()))

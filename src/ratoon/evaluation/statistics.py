"""Means with their 95 % intervals."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from scipy.special import ndtri, stdtrit

QUANTILE = 0.975

MIN_CLUSTERS = 6
"""The fewest clusters that can pass a sign test: five agree by chance once in 16 times."""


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

    With fewer than `MIN_CLUSTERS` there is no interval, except for a share of right answers: it
    would rest on the values being normal, which so few cannot show.

    Args:
        observations: At least one.
        extremes: For right-or-wrong data, (0, 1), and for differences of such data, (-1, 1).
            These often agree throughout, which would make the interval a point, so it is taken
            with a few made-up observations of each extreme, as Agresti and Coull do.
    """
    strata = _stratify(observations)
    value = fmean(stratum.mean for stratum in strata)
    clusters = {cluster for stratum in strata for cluster in stratum.clusters}
    if len(clusters) < MIN_CLUSTERS and extremes != (0, 1):
        return Estimate(value, None)

    covariance = _covariance_between(strata)
    if extremes:
        low, high = extremes
        made_up = 2 / (high - low) / len(strata)
        means, variances = np.array([s.padded_moments(extremes, made_up) for s in strata]).T
        margin = ndtri(QUANTILE) * math.sqrt(variances.sum() + covariance) / len(strata)
        lower, upper = float(means.mean() - margin), float(means.mean() + margin)
        return Estimate(value, (max(low, min(lower, value)), min(high, max(upper, value))))

    if any(len(stratum.clusters) < 2 for stratum in strata):
        return Estimate(value, None)
    variances = np.array([stratum.variance for stratum in strata])
    if not any(np.ptp(stratum.values) for stratum in strata) or not variances.any():
        return Estimate(value, (value, value))
    freedom = [max(1.0, stratum.effective_size - 1) for stratum in strata]
    degrees = 1 / ((variances / variances.sum()) ** 2 / freedom).sum()
    error = math.sqrt(variances.sum() + covariance) / len(strata)
    margin = float(stdtrit(degrees, QUANTILE) * error)
    return Estimate(value, (value - margin, value + margin))


def pooled(observations: Sequence[Observation]) -> tuple[np.ndarray, np.ndarray]:
    """Each cluster's mean, and its weight in the mean over strata."""
    strata = _stratify(observations)
    places: dict[str | int, int] = {}
    place = [places.setdefault(name, len(places)) for one in strata for name in one.clusters]
    shares = np.concatenate([one.weights / one.weights.sum() for one in strata])
    values = np.concatenate([one.values for one in strata])
    weights = np.bincount(place, shares)
    return np.bincount(place, shares * values) / weights, weights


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
        """Each cluster's weighted deviation from the mean."""
        return np.asarray(self.weights / self.weights.sum() * (self.values - self.mean))

    @property
    def effective_size(self) -> float:
        """Kish's effective sample size."""
        return float(self.weights.sum() ** 2 / (self.weights**2).sum())

    @property
    def variance(self) -> float:
        """The variance of the mean.

        A heavy cluster pulls the mean towards itself and so understates its residual. Bell and
        McCaffrey's correction makes up for that. With equal weights, it is Bessel's correction.
        """
        shares = self.weights / self.weights.sum()
        others = (shares**2).sum() - shares**2
        return float((self.residuals**2 / ((1 - shares) ** 2 + others)).sum())

    def padded_moments(self, extremes: tuple[float, float], made_up: float) -> tuple[float, float]:
        """The mean and its variance, with ``made_up`` observations added at each extreme."""
        counts = self.weights / self.weights.sum() * self.effective_size
        values, counts = np.append(self.values, extremes), np.append(counts, [made_up, made_up])
        mean = np.average(values, weights=counts)
        return float(mean), float(np.average((values - mean) ** 2, weights=counts) / counts.sum())


def _stratify(observations: Sequence[Observation]) -> list[_Stratum]:
    sums: dict[str | None, dict[str | int, list[float]]] = defaultdict(dict)
    for index, seen in enumerate(observations):
        total = sums[seen.stratum].setdefault(seen.cluster or index, [0.0, 0.0])
        total[0] += seen.weight * seen.value
        total[1] += seen.weight
    strata = []
    for clusters in sums.values():
        weighted, weights = np.array(list(clusters.values())).T
        strata.append(_Stratum(list(clusters), weighted / weights, weights))
    return strata


def _covariance_between(strata: Sequence[_Stratum]) -> float:
    """What clusters that span strata add to the variance. They may never narrow an interval."""
    if len(strata) == 1:
        return 0.0
    pulls = defaultdict(list)
    for stratum in strata:
        for cluster, residual in zip(stratum.clusters, stratum.residuals, strict=True):
            pulls[cluster].append(float(residual))
    return max(0.0, sum(sum(pull) ** 2 - sum(r**2 for r in pull) for pull in pulls.values()))

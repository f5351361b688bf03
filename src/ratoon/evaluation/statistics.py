"""Means with their 95 % intervals."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

QUANTILE = 0.975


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
    strata = _clusters_by_stratum(observations)
    value = float(np.mean([np.average(values, weights=weights) for values, weights in strata]))
    if extremes:
        low, high = extremes
        made_up = 2 / (high - low) / len(strata)
        moments = [_padded_moments(*stratum, extremes, made_up) for stratum in strata]
        means, variances = np.array(moments).T
        margin = ndtri(QUANTILE) * math.sqrt(variances.sum()) / len(strata)
        lower, upper = float(means.mean() - margin), float(means.mean() + margin)
        return Estimate(value, (max(low, min(lower, value)), min(high, max(upper, value))))

    freedom = np.array([len(values) - 1 for values, _ in strata])
    if not freedom.all():
        return Estimate(value, None)
    variances = np.array([_variance_of_mean(*stratum) for stratum in strata])
    if not (total := variances.sum()):
        return Estimate(value, (value, value))
    degrees = 1 / ((variances / total) ** 2 / freedom).sum()
    margin = float(stdtrit(degrees, QUANTILE) * math.sqrt(total) / len(strata))
    return Estimate(value, (value - margin, value + margin))


def _clusters_by_stratum(
    observations: Sequence[Observation],
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each stratum, the mean and the total weight of each of its clusters."""
    sums: dict[str | None, dict[str | int, np.ndarray]] = defaultdict(dict)
    for index, seen in enumerate(observations):
        total = sums[seen.stratum].setdefault(seen.cluster or index, np.zeros(2))
        total += seen.weight * seen.value, seen.weight
    columns = [np.array(list(clusters.values())).T for clusters in sums.values()]
    return [(weighted / weights, weights) for weighted, weights in columns]


def _variance_of_mean(values: np.ndarray, weights: np.ndarray) -> float:
    residuals = weights / weights.sum() * (values - np.average(values, weights=weights))
    return float(len(values) / (len(values) - 1) * (residuals**2).sum())


def _padded_moments(
    values: np.ndarray, weights: np.ndarray, extremes: tuple[float, float], made_up: float
) -> tuple[float, float]:
    """The mean and its variance, with ``made_up`` observations added at each extreme."""
    counts = weights * weights.sum() / (weights**2).sum()  # they add up to the effective size
    values, counts = np.append(values, extremes), np.append(counts, [made_up, made_up])
    mean = np.average(values, weights=counts)
    return float(mean), float(np.average((values - mean) ** 2, weights=counts) / counts.sum())

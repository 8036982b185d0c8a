"""What is modelled of an output: its statistics, less the redundant ones; or a few summaries, if they are many.

Summaries are learnt by regression, as in Fearnhead and Prangle (2012): they are the combinations of many features of
the output that best predict the inputs and their squares. A poor summary widens the posterior, and does not bias it.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.fft import dct
from scipy.special import chdtri

from pymc_calib.learning.scales import centre_and_spread, squashed

MOST_MODELLED = 24  # The networks' cost grows as its square, and their errors add up over the statistics.
_MOST_LINEAR, _MOST_SQUARED = (
    256,
    128,
)  # Features of single entries. Each costs about one run's worth of accuracy.
_MOST_SERIES = 8  # An axis up to this long is taken to list different quantities.
_LAGS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24)
_QUANTILES = np.array([0, 0.02, 0.05, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 0.95, 0.98, 1])
_FAR_WEIGHT = 0.1  # Runs out of focus need only be told from those in it.
_LEAST_EXPLAINED = 0.02  # A summary that predicts less of its target adds more error than information.
_FALSE_ALARMS = (
    0.01  # The chance that any of the statistics which are only noise is taken to depend on the inputs.
)
_MOST_RUNS, _NUMBERS_AT_ONCE = 3000, 2**21


def informative_columns(statistics: np.ndarray) -> np.ndarray:
    """Return the columns that vary, and that earlier ones do not determine, linearly or by their order."""
    varying = np.flatnonzero(np.ptp(statistics, axis=0) > 1e-13 * np.abs(statistics).max(axis=0))
    if not 1 < len(varying) <= min(4 * MOST_MODELLED, len(statistics) / 3):
        return varying
    centre, spread = centre_and_spread(statistics[:, varying])
    standard = np.column_stack([np.ones(len(statistics)), (statistics[:, varying] - centre) / spread])
    standard /= np.abs(standard).max(axis=1, keepdims=True)  # Or one huge run would make all columns alike.
    kept, orders = [0], set()
    for at in range(1, standard.shape[1]):
        values = statistics[:, varying[at - 1]]
        order = np.unique(values, return_inverse=True)[1]
        left = abs(np.linalg.qr(standard[:, [*kept, at]], mode="r")[-1, -1])
        if left > 1e-6 * np.linalg.norm(standard[:, at]) and order.tobytes() not in orders:
            kept.append(at)
            orders |= {order.tobytes(), (order.max() - order).tobytes()}
    return varying[np.array(kept[1:]) - 1]


def few_among_noise(inputs: np.ndarray, statistics: np.ndarray, focus: np.ndarray) -> np.ndarray | None:
    """Return the columns that depend on the inputs, if they are few and no summary of the others does.

    Modelled as they are, they keep what a summary would lose, such as the correlation of a few points.
    """
    is_telling = _dependence(inputs, statistics, focus) > 0
    if not 0 < is_telling.sum() <= MOST_MODELLED / 2:
        return None
    others = statistics[:, ~is_telling]
    summaries = Summaries.fit(inputs, others, focus, others.shape[1:])[1]
    if _dependence(inputs, summaries, focus).max() > _LEAST_EXPLAINED:
        return None
    return (telling := np.flatnonzero(is_telling))[informative_columns(statistics[:, telling])]


def _dependence(inputs: np.ndarray, statistics: np.ndarray, focus: np.ndarray) -> np.ndarray:
    """Return the share of each column's variance, or of its size's, that the inputs explain beyond chance."""
    targets = _targets(inputs, focus)
    basis = np.linalg.qr(targets - targets.mean(axis=0))[0]
    centre, spread = _standardiser(statistics, focus)
    shares = np.zeros(statistics.shape[1])
    for own in _chunks(statistics.T):
        standard = ((statistics[:, own] - centre[own]) / spread[own]).clip(-3, 3)
        for values in (standard, np.abs(standard)):
            total = np.maximum(len(values) * values.var(axis=0), 1e-300)
            shares[own] = np.maximum(shares[own], np.square(basis.T @ values).sum(axis=0) / total)
    return shares - chdtri(basis.shape[1], _FALSE_ALARMS / (2 * len(shares))) / len(inputs)


@dataclass(frozen=True, eq=False)
class Summaries:
    """A linear map of standardised features. ``entries`` and ``features`` each hold centres and spreads.

    ``farthest`` is the greatest distance of a run in focus from the features' centre.
    """

    shape: list[int]
    entries: np.ndarray
    features: np.ndarray
    coefficients: np.ndarray
    farthest: float

    @classmethod
    def fit(
        cls, inputs: np.ndarray, statistics: np.ndarray, focus: np.ndarray, shape: tuple[int, ...]
    ) -> tuple[Self, np.ndarray]:
        """Also return each run's summaries as if it had been left out, since the observation was."""
        entries = _standardiser(statistics, focus)
        features = _features(statistics, entries, list(shape))
        standardiser = _standardiser(features, focus)
        roots = np.sqrt(np.where(focus, 1.0, _FAR_WEIGHT))[:, None]
        design = np.empty((len(features), features.shape[1] + 1))
        design[:, 0] = 1
        for rows in _chunks(features):
            design[rows, 1:] = squashed((features[rows] - standardiser[0]) / standardiser[1])
        del features
        farthest = math.sqrt(np.vecdot(design, design)[focus].max())
        design *= roots
        variances, axes = np.linalg.eigh(design.T @ design)
        design, targets = design @ axes, _targets(inputs, focus) * roots
        moments, fits = design.T @ targets, []
        for ridge in focus.sum() * np.logspace(-5, 0, 6):
            shrunk = 1 / (np.maximum(variances, 0) + ridge)
            leverage = np.einsum("ij,ij,j->i", design, design, shrunk)[:, None]
            left_out = (design @ (shrunk[:, None] * moments) - leverage * targets) / (1 - leverage)
            unexplained = np.square(left_out - targets)[focus].mean(axis=0)
            fits.append((unexplained, left_out / roots, axes @ (shrunk[:, None] * moments)))
        chosen = np.array([fit[0] for fit in fits]).argmin(axis=0)
        left_out, coefficients = (
            np.column_stack([fits[best][part][:, target] for target, best in enumerate(chosen)])
            for part in (1, 2)
        )
        mixing = _best_combinations(left_out[focus], targets[focus], inputs.shape[1])
        return cls(list(shape), entries, standardiser, coefficients @ mixing, farthest), left_out @ mixing

    def __call__(self, statistics: np.ndarray) -> np.ndarray:
        return self.coefficients[0] + self._standard(statistics) @ self.coefficients[1:]

    def remoteness(self, statistics: np.ndarray) -> np.ndarray:
        """Return each row's distance from the features' centre, over that of the farthest run in focus."""
        return np.linalg.norm(self._standard(statistics), axis=1) / self.farthest

    def _standard(self, statistics: np.ndarray) -> np.ndarray:
        return squashed(
            (_features(statistics, self.entries, self.shape) - self.features[0]) / self.features[1]
        )


def _standardiser(values: np.ndarray, focus: np.ndarray) -> np.ndarray:
    centre, spread = centre_and_spread(values[np.flatnonzero(focus)[-_MOST_RUNS:]])
    spread = np.where(spread > 1e-12 * np.abs(centre), spread, np.ptp(values, axis=0))
    return np.array([centre, np.where(spread > 1e-12 * np.abs(centre), spread, np.inf)])


def _targets(inputs: np.ndarray, focus: np.ndarray) -> np.ndarray:
    """Return the inputs and their products, orthonormal over the focus. Products tell what mirrored modes share."""
    count = inputs.shape[1]
    first, second = np.triu_indices(count) if count <= _MOST_SERIES else np.diag_indices(count)
    targets = np.hstack([inputs, squashed(inputs[:, first] * inputs[:, second] / 2)])
    targets -= targets[focus].mean(axis=0)
    covariance = np.cov(targets[focus].T) + 1e-6 * np.eye(targets.shape[1])
    return squashed(np.linalg.solve(np.linalg.cholesky(covariance), targets.T).T)


def _best_combinations(predicted: np.ndarray, targets: np.ndarray, n_inputs: int) -> np.ndarray:
    """Return the directions among the targets that are best predicted: up to two more than there are inputs."""
    errors = predicted - targets
    explained, axes = np.linalg.eigh((targets.T @ targets - errors.T @ errors) / len(targets))
    count = np.clip((explained > _LEAST_EXPLAINED).sum(), 1, n_inputs + 2)
    return axes[:, ::-1][:, :count]


def _chunks(table: np.ndarray) -> list[slice]:
    size = 1 + _NUMBERS_AT_ONCE // table.shape[1]
    return [slice(start, start + size) for start in range(0, len(table), size)]


def _features(statistics: np.ndarray, entries: np.ndarray, shape: list[int]) -> np.ndarray:
    return np.vstack([_features_of_few(statistics[rows], entries, shape) for rows in _chunks(statistics)])


def _features_of_few(statistics: np.ndarray, entries: np.ndarray, shape: list[int]) -> np.ndarray:
    """Nothing says whether an output is a curve, a sample or a series in time, so there are features for each."""
    standard = squashed((statistics - entries[0]) / entries[1])
    raw, scaled = (_as_series(own, shape) for own in (np.clip(statistics, -1e100, 1e100), standard))
    n_series, length = raw.shape[1:]
    features = [dct(scaled, norm="ortho")[..., : _MOST_LINEAR // n_series]]
    starts = np.unique(np.linspace(0, length, _MOST_SQUARED // n_series, endpoint=False).astype(int))
    features.append(np.sqrt(np.add.reduceat(scaled**2, starts, axis=2)))
    for series in (raw, np.diff(raw), scaled, np.diff(scaled)):
        ordered = np.sort(series)[..., np.round(_QUANTILES * (series.shape[2] - 1)).astype(int)]
        gaps = np.diff(ordered[..., ::2])
        features += [ordered, _log(gaps), series.mean(axis=2), _log(series.std(axis=2))]
    features += [(raw == 0).mean(axis=2), np.log(np.abs(raw) + (raw == 0)).mean(axis=2)]
    for series in (raw, scaled, np.abs(scaled)):
        centred = series - series.mean(axis=2, keepdims=True)
        unit = centred / np.maximum(np.linalg.norm(centred, axis=2, keepdims=True), 1e-300)
        features += [np.vecdot(unit[..., lag:], unit[..., :-lag]) for lag in _LAGS if lag < length / 2]
        features += [(unit @ unit.mT)[:, *np.triu_indices(n_series, 1)], np.vecdot(unit**2, unit)]
        features += [np.vecdot(unit[..., 1:], unit[..., :-1] ** 2)]
        if n_series > 1:
            features.append(unit[..., 1:] @ unit[..., :-1].mT)
    return np.hstack([own.reshape(len(statistics), -1) for own in features])


def _as_series(statistics: np.ndarray, shape: list[int]) -> np.ndarray:
    """Return (run, series, entry): one series, unless the output has a short axis beside a longer one."""
    outputs, axes = statistics.reshape(-1, *shape), [at for at, size in enumerate(shape) if size > 1]
    shortest = min(axes, key=shape.__getitem__)
    if len(axes) == 1 or shape[shortest] > _MOST_SERIES:
        return outputs.reshape(len(outputs), 1, -1)
    moved = np.moveaxis(outputs, 1 + shortest, 1)
    return moved.reshape(len(outputs), shape[shortest], math.prod(shape) // shape[shortest])


def _log(sizes: np.ndarray) -> np.ndarray:
    return np.log(sizes + (sizes == 0))

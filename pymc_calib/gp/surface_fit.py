"""Fitting each component's surfaces, and judging them against predictions from the nearest runs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_calib.gp.components import NeighbourGP, shuffled_runs
from pymc_calib.gp.conditioned import VARIANCE, Component, nugget_of
from pymc_calib.gp.forms import Form, Search
from pymc_calib.gp.inducing import InducedGP, choose_centres
from pymc_calib.gp.kernel import Features, make_kernel
from pymc_calib.gp.surface import FAMILY, KernelSum, SurfaceGP, Surfaces

# A fit takes the runs times the square of the centres: some 6 s for 20,000 runs.
_CENTRES, _CANDIDATES_PER_CENTRE = 2000, 3
# Twice the centres divide the squared error by about 2 for a rough simulator, and by up to this for a smooth one.
_MOST_GAIN = 10.0
# So many runs are left out in turn, and never more than a quarter. The surfaces' squared error on them may exceed the
# neighbours' by this share, which chance alone would give.
_MOST_TESTED, _LEEWAY = 1000, 0.1
# A variance under this share of the runs' is below that of any measurement.
_NEGLIGIBLE = 1e-8
# The variance is probed at so many points of each of two kinds, and its lengths are found on a few of them.
_PROBES, _PROBES_FOR_LENGTHS, _MOST_VARIANCE_CENTRES = 1000, 300, 500
# Its logarithm is followed to about this sd. The surface is refused if it misses this share of probes by this factor.
_LOG_SD, _MOST_MISSED, _MISS = 0.1, 0.01, 10.0
_PAIRS, _STRETCHES = 300, np.geomspace(1.0, 1e6, 61)
# So many probes for each input go up to this far beyond the cube. The variance grows as fast as at this share of them.
_PROBES_BEYOND, _BEYOND, _SHARE_COVERED = 40, 0.2, 0.9


class Tested(NamedTuple):
    """One component's surfaces, and at the runs of ``rows`` the errors of leaving each out, and the variances."""

    surfaces: Surfaces
    rows: np.ndarray
    errors: np.ndarray
    variances: np.ndarray


def fit_surfaces(local: Sequence[NeighbourGP], features: Features, sizes: np.ndarray) -> list[Tested] | None:
    """Return every component's surfaces, or None if the ``local`` processes predict better.

    They do where the simulator has more detail than the centres can hold. ``sizes`` are the squared norms of the
    basis vectors, so that the errors are compared in the outputs.
    """
    allowed, found, squares = sizes @ [_allowed_square(own) for own in local], [], np.zeros(len(local))
    for at, own in enumerate(local):
        tested = _tested(own, features, _CENTRES, (_MOST_GAIN * allowed - squares.sum()) / sizes[at])
        if tested is None:
            return None
        found.append(tested)
        squares[at] = sizes[at] * np.mean(tested.errors**2)
    # The components that err most get twice the centres, while the gain so far promises to be enough.
    order, gain = np.argsort(-squares), _MOST_GAIN
    for done, at in enumerate(order.tolist()):
        hope = squares[order[:done]].sum() + squares[order[done:]].sum() / gain
        if squares.sum() <= allowed or hope > allowed:
            break
        if len(found[at].surfaces.coefficients) == _CENTRES and (
            finer := _tested(local[at], features, 2 * _CENTRES, squares[at] / sizes[at])
        ):
            square = sizes[at] * np.mean(finer.errors**2)
            found[at], squares[at], gain = finer, square, squares[at] / square
    return found if squares.sum() <= allowed else None


def _tested_rows(component: Component) -> np.ndarray:
    return shuffled_runs(component)[: min(_MOST_TESTED, len(component.weights) // 4)]


def _allowed_square(local: NeighbourGP) -> float:
    runs = local.component.take(rows := _tested_rows(local.component))
    square = np.mean((runs.weights - local.leave_one_out(rows)[0]) ** 2)
    return square + _LEEWAY * max(square - runs.noise.mean(), 0.0) + _NEGLIGIBLE * np.mean(runs.weights**2)


def _tested(local: NeighbourGP, features: Features, n_centres: int, most_square: float) -> Tested | None:
    """Return None if the mean squared error exceeds ``most_square``, or no surfaces can be fitted."""
    component, hyper, rows = local.component, local.hyper, _tested_rows(local.component)
    try:
        fit = _Fit(component.take(shuffled_runs(component)), hyper, features, len(rows), n_centres)
        surfaces = fit.surfaces() if np.mean(fit.errors**2) <= most_square else None
    except np.linalg.LinAlgError:
        return None
    if surfaces is None:
        return None
    variances = SurfaceGP(component.kernel, hyper, features, surfaces).marginal(component.points[rows])[1]
    return Tested(surfaces, rows, fit.errors, variances)


class _Fit:
    """Fits the mean at once, and the rest on request. The first runs are no centres, and have left-out ``errors``."""

    def __init__(
        self, component: Component, hyper: np.ndarray, features: Features, n_tested: int, n_centres: int
    ) -> None:
        self._component, self._hyper, self._features = component, hyper, features
        self._rng, self._kernel = np.random.default_rng(0), make_kernel(features, FAMILY)
        plain = replace(component, kernel=component.kernel.unwarped, points=component.warped)
        candidates = plain.take(np.arange(n_tested, len(plain.weights))[: _CANDIDATES_PER_CENTRE * n_centres])
        self._induced = InducedGP(plain, hyper, choose_centres(candidates, hyper, n_centres, self._rng))
        self.errors = self._induced.left_out_errors(np.arange(n_tested))

    def surfaces(self) -> Surfaces | None:
        """Return None if no smooth surface follows the variance."""
        probes, floor = self._probes(), _NEGLIGIBLE * np.mean(self._component.weights**2)
        variances = self._induced.variance(probes) + floor / 100
        level = np.log(variances).mean()
        log = self._surface(probes, np.log(variances) - level)
        fitted, floor = np.exp(level + log(probes)[:, 0]), floor + nugget_of(self._hyper)
        # The mean of logarithms falls short of the mean.
        shortfall = (variances / fitted).clip(max=_MISS).mean()
        misses = np.abs(np.log((shortfall * fitted + floor) / (variances + floor)))
        if not np.mean(misses < math.log(_MISS)) >= 1 - _MOST_MISSED:
            return None
        return Surfaces(
            centres=self._induced.centres.T.copy(),
            coefficients=self._induced.coefficients,
            variance_centres=log.centres,
            variance_coefficients=log.coefficients,
            variance_beta=log.beta,
            level=float(level + math.log(shortfall)),
            stretch=self._stretch(probes),
            growth=self._growth(probes[:_PROBES_BEYOND]),
        )

    def _probes(self) -> np.ndarray:
        """Return warped points: the tested runs, some even over the cube, and some that favour its faces."""
        counts = self._features.n_categories
        even = self._rng.random((2 * _PROBES, len(counts)))
        unit = np.vstack([even[:_PROBES], np.sin(np.pi / 2 * even[_PROBES:]) ** 2])
        spread = self._features(np.where(counts > 0, np.floor(even * counts), unit))
        points = np.vstack([self._component.points[: len(self.errors)], spread])
        return self._component.kernel.warp(self._rng.permutation(points))

    def _surface(self, probes: np.ndarray, logs: np.ndarray) -> KernelSum:
        spread, n_inputs = max(logs.std(), _LOG_SD), self._kernel.n_inputs
        own = Component(self._kernel, probes, logs / spread, np.full(len(logs), (_LOG_SD / spread) ** 2), 0.0)
        few = Search(own.take(np.arange(_PROBES_FOR_LENGTHS)), self._features, "constant", np.zeros(n_inputs))
        hyper = few.fit(Form(FAMILY)).hyper
        fitted = InducedGP(own, hyper, choose_centres(own, hyper, _MOST_VARIANCE_CENTRES, self._rng))
        coefficients = spread * hyper[VARIANCE] * fitted.coefficients
        return KernelSum(self._kernel, hyper[:VARIANCE], 1.0, fitted.centres.T.copy(), coefficients)

    def _stretch(self, probes: np.ndarray) -> float:
        """Match ρ to the correlation of pairs at all distances."""
        first, far, beta = probes[:_PAIRS], probes[_PAIRS : 2 * _PAIRS], self._hyper[:VARIANCE]
        pairs = np.stack([first, first + np.geomspace(1e-3, 1, _PAIRS)[:, None] * (far - first)], axis=1)
        covariance = self._induced.covariance(pairs)
        # Rounding may leave a variance at or below 0.
        variances = np.einsum("sii->si", covariance).clip(min=1e-14 * self._hyper[VARIANCE])
        wanted = (covariance[:, 0, 1] / np.sqrt(variances.prod(axis=1))).clip(-1, 1)
        tried = np.array([self._kernel.within(own * beta, 1.0, 0.0, pairs)[:, 0, 1] for own in _STRETCHES])
        return float(_STRETCHES[((tried - wanted) ** 2).sum(axis=1).argmin()])

    def _growth(self, probes: np.ndarray) -> np.ndarray:
        """Find how fast the log variance closes its gap to the prior's, in steps straight out through each face."""
        rates, faces = np.zeros(probes.shape[1]), np.arange(len(probes)) % 2
        steps, prior = np.linspace(0.1, 1.0, len(probes)) * _BEYOND, self._hyper[VARIANCE]
        for feature in np.flatnonzero(self._features.category < 0):
            points = np.vstack([probes, probes])
            points[:, feature] = np.append(faces, faces + (2 * faces - 1) * steps)
            near, far = -np.log((self._induced.variance(points) / prior).clip(1e-14, 0.99)).reshape(2, -1)
            rates[feature] = np.quantile(np.log(near / far) / steps, _SHARE_COVERED)
        return rates.clip(min=0)

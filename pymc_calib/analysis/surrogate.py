"""A learnt likelihood from the runs of a fixed design, so that sampling it needs no more simulations."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import ndtr

from pymc_calib.analysis.emulator import Emulator
from pymc_calib.analysis.labelling import unit_points
from pymc_calib.data.aliases import Bounds, Table
from pymc_calib.data.coordinates import input_coords
from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import counted, warn
from pymc_calib.data.options import checked_count
from pymc_calib.data.pairing import in_order, in_rows, labels_of
from pymc_calib.data.readers.design import read_design
from pymc_calib.data.readers.tables import is_unlabelled
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.learning.density import LearnedCurve, LearnedDensity
from pymc_calib.learning.summaries import MOST_MODELLED
from pymc_calib.learning.trust import self_test
from pymc_calib.models.abc.learned import learned_term
from pymc_calib.models.abc.likelihoods import by_labels, checked_data, checked_epsilon, flattened, parts_of
from pymc_calib.models.abc.record import statistic_labels
from pymc_calib.models.abc.term import Summary, statistics_of, summarise
from pymc_calib.models.graphs import cut, prior_draws_within, static_shape
from pymc_calib.simulators.batches import Batch
from pymc_calib.simulators.simulator import Simulator
from pymc_calib.steps.mixture import Mixture
from pymc_calib.steps.population import search

_FEWEST_POINTS = 5  # With fewer, a trend cannot be told from a curve.
# Moments come from so many draws of each member at a point, as far as this many in all allow.
_DRAWS_PER_POINT, _DRAWS_IN_ALL = (100, 2000), 10_000
_LEAST_NOISE = 1e-3  # Of the mean's uncertainty: nothing, but it has a logarithm.
_N_DRAWS, _N_SCOUTS = 400, 1000  # The posterior at which the density is tested can be rough.


class Surrogate:
    """Learns the density of a stochastic simulator's statistics, given its inputs, from the runs of a design.

    The density is that of :func:`LearnedLikelihood`, which chooses its own runs and so needs fewer.
    :meth:`from_simulator` makes the runs for you.

    Parameters
    ----------
    design : DataFrame, array or dict
        One row for each run. Equal rows are replicates.
    outputs : array_like
        The raw output of each run, along the first axis; NaN for a failure.
    bounds : dict or array, optional
        As in :class:`Ensemble`.
    summary : callable, optional
        Maps one output to its statistics, as in :func:`SyntheticLikelihood`.

    Raises
    ------
    ValueError
        If the outputs don't match the design, under 50 runs or five points succeeded, or a statistic never varies.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> rate = np.repeat(np.linspace(10, 20, 8), 200)
    >>> surrogate = pmc.Surrogate({"rate": rate}, np.random.default_rng(0).poisson(rate))
    >>> surrogate.predict({"rate": [16.0]})["noise_sd"].values.round()
    array([[4.]])
    """

    def __init__(
        self,
        design: Table,
        outputs: ArrayLike,
        *,
        bounds: Bounds | None = None,
        summary: Summary | None = None,
    ) -> None:
        table = read_design(design, bounds, ())
        columns = labels_of(outputs, 1) if np.ndim(outputs) == 2 else None
        self._columns = None if columns is None or is_unlabelled(columns) else columns
        outputs = np.array(in_rows(outputs, labels_of(table), "the outputs", "the design"), dtype=float)
        if outputs.shape[:1] != (len(table),):
            raise ValueError(
                f"The design has {len(table)} rows, so outputs needs as many: got {outputs.shape}."
            )
        self._shape, self._summary, self._runs = outputs.shape[1:], summary, _statistics(outputs, summary)
        succeeded, points = np.isfinite(self._runs[:, 0]), table.drop_duplicates().reset_index(drop=True)
        self._points = table[succeeded].drop_duplicates().reset_index(drop=True)
        if len(self._points) < _FEWEST_POINTS:
            raise ValueError(
                f"Only {len(self._points)} of the design's {len(points)} points have a run that succeeded, and "
                f"learning takes at least {_FEWEST_POINTS}. Add points, or mend the simulator."
            )
        if (constant := np.ptp(self._runs[succeeded], axis=0) == 0).any():
            raise ValueError(f"Statistics {np.flatnonzero(constant).tolist()} never vary. Leave them out.")
        if not succeeded.all():
            warn(
                f"{(~succeeded).sum()} of {len(table)} runs failed. The likelihood is multiplied by the learnt "
                "chance of success."
            )
        self._space = Ensemble(points, np.arange(len(points)), bounds=bounds).inputs
        self._thetas = self._space.to_values(table)
        self._density = self._learnt(self._runs, None if summary else self._shape)

    def __repr__(self) -> str:
        statistics = counted(self._runs.shape[1], "statistic")
        return f"Surrogate of {statistics} from {len(self._points)} points\n  {self._space}"

    @classmethod
    def from_simulator(
        cls,
        simulator: Simulator,
        design: Table,
        *,
        replicates: int = 20,
        bounds: Bounds | None = None,
        summary: Summary | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        same_simulator: bool = False,
        executor: Executor | None = None,
        random_seed: int | np.random.Generator | None = None,
        progressbar: bool = True,
    ) -> Self:
        """Run a stochastic :class:`Simulator` ``replicates`` times at each row of a design, and fit to that.

        The other options are those of :func:`run_ensemble`, and an error carries the finished ``runs`` as there.

        Raises
        ------
        TypeError
            If ``simulator`` is not a stochastic :class:`Simulator`.
        SimulatorError
            If every run fails.
        """
        if not (isinstance(simulator, Simulator) and simulator.stochastic):
            raise TypeError(
                "A surrogate needs pmc.Simulator(fn, shape=..., stochastic=True). For a deterministic "
                "simulator, use run_ensemble and Emulator."
            )
        checked_count("replicates", replicates, least=1)
        table = read_design(design, bounds, ())
        table = table.iloc[np.repeat(np.arange(len(table)), replicates)].reset_index(drop=True)
        batch = Batch(simulator, table)
        with batch.carried_by_errors():
            batch.run(
                checkpoint=checkpoint,
                same_simulator=same_simulator,
                executor=executor,
                random_seed=random_seed,
                progressbar=progressbar,
            )
            if batch.interrupted:
                raise KeyboardInterrupt
            outputs, _ = batch.reduced()
            if not outputs.size:
                raise batch.error("Every run failed.")
            if len(batch.failures):
                warn(batch.report("The first run that failed:", most=1))
            return cls(batch.design, outputs.reshape(-1, *simulator.shape), bounds=bounds, summary=summary)

    def predict(self, inputs: Table) -> xr.Dataset:
        """Return the statistics' ``mean``, its uncertainty ``sd``, and one run's ``noise_sd``, by point.

        They are those of the runs that succeed, and come from draws of the density.
        """
        unit = unit_points(self._space, inputs)
        thetas = self._space.unit_to_values(unit)
        moments = np.empty((3, len(thetas), self._runs.shape[1]))
        with one_blas_thread():
            for columns, density in self._covering:
                moments[..., columns] = _moments(density, thetas)
        if self._noiseless is not None:
            columns, emulator = self._noiseless
            at = emulator.predict(self._space.from_values(thetas))
            moments[..., columns] = at["mean"], at["sd"], _LEAST_NOISE * at["sd"]
        variables = {
            key: (("point", "output"), own)
            for key, own in zip(("mean", "sd", "noise_sd"), moments, strict=True)
        }
        return xr.Dataset(
            variables, input_coords(self._space, unit, "point") | {"output": np.arange(moments.shape[2])}
        )

    @cached_property
    def mean(self) -> Emulator:
        """An emulator of the statistics' means, for the analyses that take one. It is fitted when first used."""
        at = self.predict(self._points)
        return self._emulated(at["mean"].to_numpy(), at["sd"].to_numpy())

    @cached_property
    def log_variance(self) -> Emulator:
        """The same for the logarithms of their variances."""
        at = self.predict(self._points)
        # For normal draws, a log variance is √2 times as uncertain as the mean is in sds.
        return self._emulated(
            2 * np.log(at["noise_sd"].to_numpy()), 2**0.5 * (at["sd"] / at["noise_sd"]).to_numpy()
        )

    @cached_property
    def correlation(self) -> np.ndarray:
        """The correlations of the statistics' noise, over all the runs."""
        succeeded = np.isfinite(self._runs[:, 0])
        thetas, point_of_run = np.unique(self._thetas[succeeded], axis=0, return_inverse=True)
        at = self.predict(self._space.from_values(thetas)).isel(point=point_of_run)
        return np.atleast_2d(np.corrcoef(((self._runs[succeeded] - at["mean"]) / at["noise_sd"]).T))

    def likelihood(
        self,
        name: str,
        theta: pt.Variable | Sequence[pt.Variable | float],
        *,
        observed: ArrayLike,
        epsilon: ArrayLike = 0.0,
        dims: str | Sequence[str] | None = None,
    ) -> pt.TensorVariable:
        """Add the learnt likelihood to the enclosing model, which any sampler can then sample.

        The priors of ``theta`` are cut to the design's bounds.

        Parameters
        ----------
        name, observed, epsilon
            As in :func:`SyntheticLikelihood`. With an ``epsilon``, the density is learnt again with that noise.
        theta : tensor or list of tensors
            The simulator's inputs, in the order of the design's columns.
        dims : str, optional
            The dimension of the statistics.

        Returns
        -------
        TensorVariable
            The observed statistics. Their predictive draws come from the surrogate.

        Raises
        ------
        ValueError
            If ``theta`` or ``observed`` does not fit the runs, if a prior lies outside the bounds, or if the density
            fails its test of itself at these data.
        """
        if self._columns is not None:
            observed = pd.Series(in_order(observed, self._columns, "observed"), self._columns)
        # Named outputs fix the order, and with a summary dims is not the data's.
        data_dims = dims if self._summary is None and self._columns is None else None
        observed, epsilon = by_labels(observed, epsilon, self._summary, data_dims)
        data, statistics = checked_data(observed, self._shape, self._summary)
        tolerance = checked_epsilon(epsilon, len(statistics))
        parts = list(_bounded_parts(theta, self._space))
        density = self._trusted(statistics, tolerance)
        _keep_within_bounds(name, parts)
        labels = statistic_labels(data, self._summary, None) if self._summary else self._columns
        known = {"is_summarised": self._summary is not None} | (
            {} if labels is None else {"labels": [*map(str, labels)]}
        )
        return learned_term(name, density, theta, statistics, dims=dims, known=known)

    def _learnt(self, runs: np.ndarray, shape: tuple[int, ...] | None = None) -> LearnedDensity:
        with one_blas_thread():
            return LearnedDensity.fit(
                self._thetas, runs, np.random.default_rng(0), shape=shape, by_point=True
            )

    def _trusted(self, statistics: np.ndarray, tolerance: np.ndarray) -> LearnedDensity:
        rng, density = np.random.default_rng(1), self._density
        if tolerance.any():
            blurred = self._runs + tolerance * rng.standard_normal(self._runs.shape)
            density = self._learnt(blurred, None if self._summary else self._shape)
        with one_blas_thread():
            thetas = _flat_posterior(density.given(statistics), self._space, rng)
            # The priors are cut to the bounds, which the user vouches for.
            faults = self_test(density, statistics, thetas, rng)._replace(uncovered=0.0).faults()
        if faults:
            raise ValueError(
                f"The surrogate cannot be trusted for these data. {' '.join(faults)} More points help more than more "
                "replicates, and LearnedLikelihood puts its calls where the posterior is."
            )
        return density

    @cached_property
    def _covering(self) -> list[tuple[np.ndarray, LearnedDensity]]:
        """Densities that model every statistic between them. The likelihood's may drop or summarise some."""
        own = self._density
        found = [] if own.columns is None else [(own.columns, own)]
        left = np.setdiff1d(np.arange(self._runs.shape[1]), found[0][0] if found else [])
        while len(left):
            density = self._learnt(self._runs[:, left[:MOST_MODELLED]])
            found.append((left[density.columns], density))
            left = np.setdiff1d(left, found[-1][0])
        return found

    @cached_property
    def _noiseless(self) -> tuple[np.ndarray, Emulator] | None:
        """The statistics on which all replicates agree, and their emulator. A density would see only their levels."""
        succeeded = np.isfinite(self._runs[:, 0])
        by_point = pd.DataFrame(self._runs[succeeded]).groupby(list(self._thetas[succeeded].T), sort=False)
        columns = np.flatnonzero((by_point.nunique() == 1).all())
        if not len(columns) or (by_point.size() > 1).sum() < _FEWEST_POINTS:
            return None
        return columns, self._emulated(by_point.first().to_numpy()[:, columns], None)

    def _emulated(self, values: np.ndarray, sd: np.ndarray | None) -> Emulator:
        scale = np.hypot(values.std(axis=0), 0 if sd is None else sd.mean(axis=0))
        ensemble = Ensemble(self._points, values, bounds=self._space.bounds, sd=sd, scale=scale)
        return Emulator.fit(ensemble, kernel="squared_exponential", basis=np.eye(values.shape[1]))


def _statistics(outputs: np.ndarray, summary: Summary | None) -> np.ndarray:
    sizes = (summarise(output, summary).size for output in outputs if not np.isnan(output).all())
    return statistics_of(outputs, summary, max(sizes, default=1))


def _moments(density: LearnedDensity, thetas: np.ndarray) -> np.ndarray:
    """Return the mean, its sd and the noise's sd, each by (point, statistic)."""
    count, by_member = int(np.clip(_DRAWS_IN_ALL // len(thetas), *_DRAWS_PER_POINT)), []
    for member in range(len(density.weights[0])):
        own = replace(density, weights=[layer[[member]] for layer in density.weights])
        draws = own.draw(thetas.repeat(count, axis=0), np.random.default_rng(member)).reshape(
            len(thetas), count, -1
        )
        by_member.append([draws.mean(axis=1), draws.var(axis=1)])
    means, variances = np.swapaxes(by_member, 0, 1)
    noise = variances.mean(axis=0)
    if (moments := density.moments(density.input_scale(thetas))) is not None:
        shared = noise * (moments.uncertainty / moments.sd**2).T
        noise = noise - shared
    else:
        # The members learn from the same runs, and share their error: at least that of a linear fit.
        shared = noise * (thetas.shape[1] + 1) / (density.n_runs - density.n_failed)
    return np.array([means.mean(axis=0), np.sqrt(means.var(axis=0, ddof=1) + shared), np.sqrt(noise)])


def _flat_posterior(log_likelihood: LearnedCurve, space: InputSpace, rng: np.random.Generator) -> np.ndarray:
    """Return draws of the inputs under a flat prior. The search is among normal scores, which have no bounds."""

    def log_posterior(scores: np.ndarray) -> np.ndarray:
        logs = log_likelihood(space.unit_to_values(ndtr(scores)), quick=True) - np.sum(scores**2, axis=1) / 2
        return np.where(np.isfinite(logs), logs, -math.inf)

    centre = np.zeros(len(space.names))
    scores, *_ = search(
        log_posterior, Mixture.single(centre, np.eye(len(centre))), centre, _N_DRAWS, _N_SCOUTS, rng
    )
    return space.unit_to_values(ndtr(scores))


type _Part = tuple[pt.Variable, pt.TensorVariable, np.ndarray, np.ndarray]


def _bounded_parts(theta: pt.Variable | Sequence[pt.Variable | float], space: InputSpace) -> Iterator[_Part]:
    """Yield each part of the inputs as given, as a tensor, and with its bounds; or refuse a prior outside them."""
    if (size := static_shape(flattened(theta))[0]) != len(space.names):
        raise ValueError(
            f"theta has {counted(size, 'value')}, but needs one value for each of {list(space.names)}."
        )
    start = 0
    for part in parts_of(theta):
        tensor = pt.as_tensor(part, allow_xtensor_conversion=True)
        shape = static_shape(tensor)
        span = range(start, start := start + math.prod(shape))
        for entry, at in enumerate(span):
            own = tensor.ravel()[entry] if shape else tensor
            prior_draws_within(own, space.names[at], space.lower[at], space.upper[at])
        yield part, tensor, space.lower[span].reshape(shape), space.upper[span].reshape(shape)


def _keep_within_bounds(name: str, parts: list[_Part]) -> None:
    model, conditions = pm.modelcontext(None).root, []
    for part, tensor, lower, upper in parts:
        if not any(rv is part and cut(model, rv, rv.name, lower, upper) for rv in tuple(model.free_RVs)):
            conditions.append(pt.all((tensor >= lower) & (tensor <= upper)))
    if conditions:
        pm.Potential(f"{name}_bounds", pt.switch(pt.all(conditions), 0.0, -np.inf))

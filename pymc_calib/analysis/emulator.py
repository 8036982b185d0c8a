"""The fitted emulator, as a fast stand-in for the simulator."""

import os
from functools import cached_property
from types import ModuleType
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pymc_calib.analysis.labelling import readout_at, unit_points
from pymc_calib.data.aliases import Table
from pymc_calib.data.coordinates import input_coords, output_coords
from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.messages import counted
from pymc_calib.data.options import checked_count
from pymc_calib.forward.draws import Draws
from pymc_calib.forward.gp_recipe import Neighbours
from pymc_calib.forward.model import Marginal
from pymc_calib.forward.readout import Readout
from pymc_calib.gp.blas import one_blas_thread
from pymc_calib.models.assembly import add_variables
from pymc_calib.models.distributions import Tensor
from pymc_calib.models.fit import Fit, read_fit
from pymc_calib.models.likelihood import DIFFERENCE, ValueAndJacobianOp, digest
from pymc_calib.models.parameters import to_points, to_unit
from pymc_calib.models.priors import Priors
from pymc_calib.models.screens import screened
from pymc_calib.models.training import checked_priors, train
from pymc_calib.storage.limits import check_fits_in_memory


class Emulator:
    """Predicts the simulator's outputs, with their uncertainty, from a sampled or saved result.

    Predictions carry the Gaussian processes' uncertainty, that of their hyperparameters, and the components that
    the basis leaves out. They leave out the runs' own Monte Carlo noise. Calling an emulator gives its mean.

    Parameters
    ----------
    idata
        The result of an emulator or calibration model, or a file of :meth:`to_netcdf`, opened with xarray.
    name
        Which ensemble, if the model had several.
    draws
        How many evenly spaced draws of the hyperparameters to average over. Time grows in proportion.

    Raises
    ------
    TypeError
        If ``idata`` is not a result.
    ValueError
        If it holds no emulator of that ``name``, or no draws. The methods refuse unknown inputs, and an ``index``
        off the grid.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_calib as pmc
    >>> design = pmc.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 20, random_seed=0)
    >>> x = np.linspace(0, 1, 5)
    >>> runs = pmc.Ensemble(design, np.outer(design["a"], 2 * x) + design[["b"]].to_numpy(), index=x)
    >>> emulator = pmc.Emulator.fit(runs)
    >>> emulator.predict({"a": [0.4], "b": [0.5]})["mean"].values.round(2)
    array([[0.5, 0.7, 0.9, 1.1, 1.3]])
    """

    def __init__(self, idata: xr.DataTree, *, name: str | None = None, draws: int = 32) -> None:
        checked_count("draws", draws)
        self._fit = read_fit(idata, name)
        if self._fit.simulated:
            raise ValueError(
                "This calibration calls the simulator itself, so it has no emulator. Use predict."
            )
        self._forward, self._draws = self._fit.forward, self._fit.draws.thinned(draws)

    @classmethod
    def fit(
        cls,
        ensemble: Ensemble,
        *,
        n_components: int | None = None,
        priors: Priors | None = None,
        kernel: str = "auto",
        mean: str = "constant",
        basis: Table | None = None,
        neighbours: Neighbours = "auto",
    ) -> Self:
        """Return an emulator, with no sampling. The options are those of :func:`emulator_model`.

        By default its form is chosen, and its variance set, by cross-validation. With a named ``kernel`` or
        ``priors`` it is held at their mode, where few runs make its intervals too narrow.
        """
        options: dict[str, Any] = {
            "n_components": n_components,
            "kernel": kernel,
            "mean": mean,
            "basis": basis,
        }
        priors = checked_priors(priors)
        runs = screened(ensemble, is_published=priors.is_published, is_exact=neighbours is None)
        forward, _ = train(runs, priors, "mode", neighbours=neighbours, **options)
        fit: Any = Fit.of(forward, runs._units)
        return cls(fit)

    @property
    def ensemble(self) -> Ensemble:
        """The runs that it was fitted to; with several fidelities, those of the lowest first."""
        return self._forward.all_runs._with(_units=self._fit.units)

    @property
    def n_components(self) -> int:
        """The number of basis vectors."""
        return self._forward.n_components

    def predict(self, inputs: Table, *, index: Table | None = None) -> xr.Dataset:
        """Return the ``mean`` and ``sd`` of the outputs, shaped (point, output), in your units.

        Parameters
        ----------
        inputs : DataFrame, dict or array
            A row for each point, with all the inputs, controls too. An array is in the design's order.
        index
            Where to interpolate the outputs to; by default the simulator's grid.
        """
        unit, outputs = unit_points(self._forward.inputs, inputs), self._readout(index)
        check_fits_in_memory(
            3.0 * len(unit) * len(outputs.space),
            f"Predicting {len(outputs.space):,} outputs at {len(unit):,} points",
            "Ask for fewer outputs with index=, or for fewer points at a time.",
        )
        with one_blas_thread():
            deviations = self._draws.deviations(self._forward.features(unit), outputs.deviations)
        (mean, variance), dims = outputs.moments(*deviations), ("point", "output")
        variables = {"mean": (dims, mean), "sd": (dims, np.sqrt(variance, out=variance))}
        return self._labelled(variables, outputs, unit)

    def sample(
        self,
        inputs: Table,
        *,
        draws: int = 100,
        index: Table | None = None,
        random_seed: int | np.random.Generator | None = None,
    ) -> xr.DataArray:
        """Return draws of the outputs, shaped (draw, point, output), that are joint over points and outputs.

        ``inputs`` and ``index`` are as in :meth:`predict`.
        """
        unit, outputs = unit_points(self._forward.inputs, inputs), self._readout(index)
        check_fits_in_memory(
            3.0 * draws * len(unit) * len(outputs.space) + 4.0 * len(unit) ** 2,
            f"Drawing {len(outputs.space):,} outputs at {len(unit):,} points jointly, {draws:,} times,",
            "Ask for fewer draws, points or outputs; or use predict.",
        )
        rng, points = np.random.default_rng(random_seed), self._forward.features(unit)
        weights = np.empty((draws, len(points), self._forward.span.shape[1]))
        owners = rng.permutation(max(draws, len(self._draws)))[:draws] % len(self._draws)
        with one_blas_thread():
            for draw, forward in enumerate(self._draws):
                if count := (owners == draw).sum():
                    weights[owners == draw] = forward.sample(points, count, rng)
        left_out = rng.standard_normal((draws, len(points), outputs.discarded.shape[1]))
        values = outputs.in_units(
            weights @ outputs.read(self._forward.span).T + left_out @ outputs.discarded.T
        )
        variables = {"simulator": (("draw", "point", "output"), outputs.limited(values))}
        return self._labelled(variables, outputs, unit)["simulator"]

    def __call__(self, inputs: Table | Tensor, *, index: Table | None = None) -> np.ndarray | Tensor:
        """Return the mean of the outputs at one point: as an array, or in a PyMC graph as a differentiable tensor.

        ``inputs`` is a vector or list in the design's order, or a dict by name. In a graph, a category is its code.
        """
        return self._at_point(inputs, index, with_variance=bool(self._forward.outputs.log.any()))[0]

    def moments(
        self, inputs: Table | Tensor, *, index: Table | None = None
    ) -> tuple[np.ndarray, np.ndarray] | tuple[Tensor, Tensor]:
        """As calling the emulator, but return the outputs' mean and variance."""
        return self._at_point(inputs, index, with_variance=True)

    def to_netcdf(self, path: str | os.PathLike[str]) -> None:
        """Save it, with its runs. ``Emulator(xarray.open_datatree(path))`` reopens it with no refit.

        Examples
        --------
        >>> import pymc_calib as pmc
        >>> import xarray as xr
        >>> runs = pmc.Ensemble({"a": [0, 1, 2, 3, 4]}, [0, 2, 4, 6, 8])
        >>> pmc.Emulator.fit(runs).to_netcdf("emulator.nc")
        >>> with xr.open_datatree("emulator.nc") as saved:
        ...     pmc.Emulator(saved)([2.5]).round(1)
        array([5.])
        """
        with pm.Model(model=None) as model:
            add_variables(model, self._draws, Priors(), is_sampled=False, units=self._fit.units)
        # The file is a result with one draw for each setting of the hyperparameters.
        rows = np.arange(len(self._draws))
        posterior = {variable.name: (("chain", "draw"), rows[None]) for variable in model.free_RVs}
        constants = {
            data.name: ([f"{data.name}_dim_{axis}" for axis in range(data.ndim)], data.get_value())
            for data in model.data_vars
        }
        groups = {
            "posterior": xr.Dataset(posterior, {"chain": [0], "draw": rows}),
            "constant_data": xr.Dataset(constants),
        }
        xr.DataTree.from_dict(groups).to_netcdf(path)

    def __repr__(self) -> str:
        ensemble, options, count = self.ensemble, self._forward.options, len(self._draws)
        parts = [
            counted(self.n_components, "component"),
            *self._forward.describe(),
            *([f"{count} draws of the hyperparameters"] if count > 1 else []),
            *([f"{options['neighbours']} neighbours"] if isinstance(options.get("neighbours"), int) else []),
        ]
        return (
            f"Emulator of {counted(ensemble.n_outputs, 'output')} from {counted(ensemble.n_runs, 'run')}: "
            f"{'; '.join(parts)}\n  {ensemble.inputs}"
        )

    @cached_property
    def _on_grid(self) -> Readout:
        return Readout(self._forward)

    @cached_property
    def _is_quick(self) -> bool:
        point = np.zeros(len(self._forward.features.input))
        return next(iter(self._draws)).at_point(point, variance=False, gradients=False) is not None

    def _readout(self, index: Any) -> Readout:
        return self._on_grid if index is None else readout_at(self._forward, index)

    def _labelled(self, variables: dict[str, Any], outputs: Readout, unit: np.ndarray) -> xr.Dataset:
        coords = output_coords(outputs.space.index)
        coords |= input_coords(self._forward.inputs, unit, "point", taken=coords)
        return self._fit.units.on(xr.Dataset(variables, coords), outputs.space.index, variables)

    def _at_point(self, inputs: Any, index: Any, *, with_variance: bool) -> tuple[Any, Any]:
        space, features, outputs = self._forward.inputs, self._forward.features, self._readout(index)
        operation = _MomentsOp(self._draws, None if self._is_quick else outputs, with_variance)

        def in_units(both: Any, library: ModuleType) -> tuple[Any, Any]:
            mean, variance = both[: operation.size], both[operation.size :]
            deviations = (
                outputs.deviations([Marginal(mean, variance)]) if self._is_quick else (mean, variance)
            )
            return outputs.moments(*deviations, library)

        if (vector := _as_vector(inputs, space)) is not None:
            units = [to_unit(vector[column], space, column) for column in range(len(space.names))]
            return in_units(operation(to_points(units, features))[0], pt)
        points = features(unit_points(space, inputs))
        if len(points) != 1:
            raise ValueError(
                f"Calling an emulator takes one point, not {len(points)}. Use predict for several."
            )
        return in_units(operation.compute(points[0], gradients=False)[0], np)


def _as_vector(inputs: Any, space: InputSpace) -> Tensor | None:
    """Return the inputs in the design's order if any of them is part of a graph; otherwise None."""
    parts = list(inputs.values()) if isinstance(inputs, dict) else inputs
    parts = parts if isinstance(parts, list | tuple) else [parts]
    if not any(isinstance(part, pt.Variable) for part in parts):
        return None
    if isinstance(inputs, dict):
        by_position = {space.find(name): value for name, value in inputs.items()}
        parts = [by_position[position] for position in sorted(by_position)]
    vector = pt.concatenate(
        [pt.as_tensor(part, dtype=getattr(part, "dtype", "float64")).ravel() for part in parts]
    )
    if vector.type.shape[0] not in (None, len(space.names)):
        raise ValueError(
            f"The emulator takes one value for each of {list(space.names)}, but got {vector.type.shape[0]}."
        )
    return pt.specify_shape(vector, len(space.names)).astype("float64")


class _MomentsOp(ValueAndJacobianOp):
    """The means at one point, then the variances: of the deviations of ``outputs``, or else of the latents."""

    stored_name = "_WeightsOp"

    def __init__(self, draws: Draws, outputs: Readout | None, with_variance: bool) -> None:
        self.size = draws.forward.n_latents if outputs is None else len(outputs.space)
        super().__init__(2 * self.size, len(draws.forward.features.input))
        self._draws, self._outputs, self._with_variance = draws, outputs, with_variance

    def compute(self, vector: np.ndarray, *, gradients: bool = True) -> tuple[np.ndarray, np.ndarray]:
        if self._outputs is not None:
            shifts = DIFFERENCE * np.eye(len(vector))[: len(vector) * gradients]
            marginals = self._draws.marginals(np.vstack([vector + shifts, vector - shifts, vector]))
            both = np.hstack(self._outputs.deviations(marginals))
            return both[-1], np.subtract(*np.split(both[:-1], 2)).T / (2 * DIFFERENCE)
        parts = np.array(
            [own.at_point(vector, variance=self._with_variance, gradients=gradients) for own in self._draws]
        )
        mean, variance = parts.mean(axis=0).transpose(1, 0, 2)
        if self._with_variance:
            deviation = parts[:, :, 0] - mean
            deviation[..., 1:] *= 2
            variance += (deviation[..., :1] * deviation).mean(axis=0)
        both = np.vstack([mean, variance])
        return both[:, 0], both[:, 1:]

    def fingerprint(self) -> dict[str, str]:
        return {"emulator": digest(self._draws.to_record())}

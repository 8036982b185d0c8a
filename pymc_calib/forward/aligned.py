"""Curves whose features move, or that end early: they are emulated on a template on which they line up.

    η(x; θ) = template(s(x; θ); θ)

The warp s is a known function of the inputs, so the likelihood stays linear and Gaussian. Only the places at which
the template's basis is read move with θ.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.index import OutputIndex
from pymc_calib.data.interpolation import evened
from pymc_calib.data.messages import listed
from pymc_calib.forward.draws import spaced
from pymc_calib.forward.model import ForwardModel, Gaussian, Reducible, features_of
from pymc_calib.forward.recipes import Recipe, restore
from pymc_calib.forward.varying import Columns, Varying, member_outputs
from pymc_calib.gp.registration import Warp, fit_warp, read_curve
from pymc_calib.storage.records import Record

# A shorter series has no features to follow.
_FEWEST_POINTS = 10
# So many runs settle a warp.
_MOST_RUNS = 200
# The template has two points for each small step of the grid, as a warp may squeeze a feature; within this limit.
_MOST_POINTS_PER_POINT = 4
# Lagrange's cubic through the nodes 0 to 3: the coefficients of 1, t, t² and t³ for each.
_CUBIC = np.linalg.inv(np.vander(np.arange(4.0), increasing=True))


class Curve(NamedTuple):
    """One series along one coordinate: its outputs in order, their places from 0 to 1, and its template's size."""

    rows: np.ndarray
    places: np.ndarray
    warp: Warp
    size: int


def find_curves(runs: Ensemble) -> list[Curve]:
    """Return the series that a warp makes easier to predict."""
    runs = runs.take(np.lexsort(runs.unit_design.T)[spaced(runs.n_runs, _MOST_RUNS)])
    index, curves = runs.index, []
    points, outputs = (
        features_of(runs.inputs, runs.inputs.names)(runs.unit_design),
        runs.output_space.modelled(runs.outputs),
    )
    for series in np.unique(index.series):
        rows = np.flatnonzero(index.series == series)
        axes = np.flatnonzero(np.ptp(index.coordinates[rows], axis=0))
        if len(rows) < _FEWEST_POINTS or len(axes) != 1:
            continue
        rows = rows[index.coordinates[rows, axes[0]].argsort()]
        places = evened(along := index.coordinates[rows, axes[0]], along)
        places = (places - places[0]) / np.ptp(places)
        if warp := fit_warp(points, places, outputs[:, rows] / runs.scale[rows].mean()):
            size = min(round(2 / np.quantile(np.diff(places), 0.1)) + 1, _MOST_POINTS_PER_POINT * len(rows))
            # More points would make the runs' noise look independent where it is not.
            size = round(warp.extent * (size if runs.sd is None else len(rows)))
            curves.append(Curve(rows, places, warp, size))
    return curves


@dataclass(frozen=True, eq=False)
class AlignedRecipe:
    """Fits ``inner`` to the aligned curves. Without ``curves``, it finds the warps itself."""

    inner: Recipe
    curves: Sequence[Curve] | None = None

    def fit(self, runs: Ensemble) -> "Aligned":
        curves = find_curves(runs) if self.curves is None else self.curves
        return Aligned(runs, self.inner.fit(_on_template(runs, curves)), curves)

    @staticmethod
    def restore(record: Record) -> "Aligned":
        curves = [Curve(**own | {"warp": Warp(**own["warp"])}) for own in record["curves"]]
        return Aligned(Ensemble.from_record(record["ensemble"]), restore(record["member"]), curves)


def screen(runs: Ensemble, inner: Recipe) -> AlignedRecipe | None:
    """Offer ``kernel="auto"`` the aligned form, if some series gains by it."""
    return AlignedRecipe(inner, curves) if (curves := find_curves(runs)) else None


def _unwarped(n_outputs: int, curves: Sequence[Curve]) -> np.ndarray:
    return np.setdiff1d(np.arange(n_outputs), [row for own in curves for row in own.rows])


def _on_template(runs: Ensemble, curves: Sequence[Curve]) -> Ensemble:
    """Return the runs, or their logarithms: first the outputs that are not warped, then each curve's template."""
    points, space = features_of(runs.inputs, runs.inputs.names)(runs.unit_design), runs.output_space
    given, sources = space.modelled(runs.outputs), [_unwarped(runs.n_outputs, curves)]
    noise = None if runs.standardised_sd is None else runs.standardised_sd * runs.scale
    outputs, sds = [given[:, sources[0]]], [] if noise is None else [noise[:, sources[0]]]
    for rows, places, warp, size in curves:
        targets = warp.places(points, np.linspace(0, 1, size))
        outputs.append(
            _completed(np.array([_read(places, *own) for own in zip(given[:, rows], targets, strict=True)]))
        )
        sources.append(rows[np.searchsorted(places, np.linspace(0, 1, size))])
        if noise is not None:
            sds.append(
                np.array(
                    [np.interp(at, places, own) for own, at in zip(noise[:, rows], targets, strict=True)]
                )
            )
    source, record = np.concatenate(sources), runs.to_record()
    labels, choice = np.array(space.index.series_labels())[source], record["scale_choice"]
    index = OutputIndex({"series": labels, "position": np.arange(len(source))}, space.index.series[source])
    changes = {
        "given_index": index.to_record(),
        "outputs": np.hstack(outputs),
        "sd": np.hstack(sds) if sds else None,
        "center": space.center[source],
        "scale": space.scale[source],
        "log_outputs": False,
        "given_names": None,
        "kept_outputs": np.arange(len(source)),
        "scale_choice": choice if isinstance(choice, str) else choice[source],
    }
    return Ensemble.from_record(record | changes).take(slice(None))


def _read(places: np.ndarray, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Read one run at the ``targets``: NaN in its gaps, and from one step beyond its ends."""
    known = np.flatnonzero(np.isfinite(values))
    if len(known) < 2:
        return np.full(len(targets), np.nan)
    at, right = places[known], np.searchsorted(places[known], targets).clip(1, len(known) - 1)
    is_near = (targets >= 2 * at[0] - at[1]) & (targets <= 2 * at[-1] - at[-2])
    return np.where(
        is_near & (known[right] - known[right - 1] == 1), read_curve(at, values[known], targets), np.nan
    )


def _completed(template: np.ndarray) -> np.ndarray:
    """Give each position that no run reaches the values of the nearest one that some do."""
    reached, positions = np.flatnonzero(np.isfinite(template).any(axis=0)), np.arange(template.shape[1])
    if not len(reached):
        raise ValueError("No run has two outputs of a curve, so the curves cannot be aligned.")
    return template[:, reached[np.rint(np.interp(positions, reached, np.arange(len(reached)))).astype(int)]]


class Aligned(Varying):
    """The member's outputs are those of the template.

    Beyond a curve's predicted end the simulator says nothing. The curve then goes on straight, and two more latents
    leave its slope and its curvature in doubt. So an observation there counts against such inputs, but by no hard
    rule: a solver may also stop because nothing changes any more.
    """

    def __init__(self, runs: Ensemble, member: ForwardModel, curves: Sequence[Curve]) -> None:
        self.ensemble, self._curves, self._columns = runs, curves, Columns(member)
        self._unwarped, self._n_doubts = (
            _unwarped(runs.n_outputs, curves),
            2 * any(own.warp.is_stretched for own in curves),
        )
        self._starts = len(self._unwarped) + np.cumsum([0, *(own.size for own in curves)])
        self._typical = self._reader(np.median(member.features(runs.unit_design), axis=0, keepdims=True))[0]
        super().__init__(runs, [member])
        vectors = self._typical @ self._columns.table[:, 1:] / runs.scale[:, None]
        self.basis, self.discarded = np.pad(vectors, ((0, 0), (0, self._n_doubts))), vectors[:, :0]
        self.numbers_per_point = member.numbers_per_point + self.basis.size
        # The doubt in the slope beyond an end: the slope there, and that of a line across the whole curve.
        self._doubts = np.zeros((2, runs.n_outputs))
        for curve, start in zip(curves, self._starts, strict=False):
            centre = member.outputs.center[start : start + curve.size]
            slopes = np.abs(centre[[3, -1]] - centre[[0, -4]]) * (curve.size - 1) / 3
            self._doubts[:, curve.rows] = (slopes + np.ptp(centre) + member.outputs.scale[start])[:, None]

    def _rescaled(self, member: ForwardModel, columns: np.ndarray) -> np.ndarray:
        return self._typical @ (member.outputs.scale[:, None] * columns) / self.ensemble.scale[:, None]

    def describe(self) -> list[str]:
        labels, phrases = self.outputs.index.series_labels(), []
        kinds = {
            "stretched to a common length": [own for own in self._curves if own.warp.is_stretched],
            "aligned to follow their moving features": [
                own for own in self._curves if own.warp.slides or own.warp.bends.any()
            ],
        }
        for phrase, curves in kinds.items():
            which = f" of {listed([labels[own.rows[0]] for own in curves])}" if curves and labels[0] else ""
            phrases += [f"curves{which} {phrase}"] * bool(curves)
        return [*phrases, *super().describe()]

    def to_record(self) -> Record:
        curves = [
            {"rows": own.rows, "places": own.places, "warp": own.warp.to_record(), "size": own.size}
            for own in self._curves
        ]
        member = self.members[0].to_record()
        return {"kind": "aligned", "ensemble": self.ensemble.to_record(), "curves": curves, "member": member}

    def _reader(self, points: np.ndarray, *, apart: bool = False) -> tuple[csr_array, np.ndarray]:
        """Return the matrix from the template to each point's outputs in turn, and how far each is beyond an end.

        With ``apart``, each point has a template of its own, and these too follow each other.
        """
        shape, size = (len(points), self.ensemble.n_outputs), self._starts[-1]
        weights, nodes, beyond = np.zeros((*shape, 4)), np.zeros((*shape, 4), dtype=int), np.zeros(shape)
        weights[:, self._unwarped, 0], nodes[:, self._unwarped, 0] = 1.0, np.arange(len(self._unwarped))
        for (rows, places, warp, count), start in zip(self._curves, self._starts, strict=False):
            positions = warp.positions(points, places)
            within = positions.clip(0, 1) * (count - 1)
            first, excess = (within.astype(int) - 1).clip(0, count - 4), positions * (count - 1) - within
            t = within - first
            own = np.stack([np.ones(t.shape), t, t * t, t * t * t], axis=-1) @ _CUBIC
            own[..., 0] -= excess / 3
            own[..., 3] += excess / 3
            weights[:, rows], nodes[:, rows] = own, (start + first)[..., None] + np.arange(4)
            beyond[:, rows] = excess / (count - 1)
        if apart:
            nodes += size * np.arange(len(points))[:, None, None]
        parts = weights.ravel(), nodes.ravel(), np.arange(0, weights.size + 1, 4)
        return csr_array(parts, shape=(beyond.size, size * (len(points) if apart else 1))), beyond

    def _doubt(self, beyond: np.ndarray) -> np.ndarray:
        """Return the columns (..., outputs, 2) of the doubt beyond the curves' ends."""
        slope = np.abs(beyond) * np.where(beyond < 0, *self._doubts)
        # The curvature takes over from a tenth of the curve's length on.
        return np.stack([slope, 10 * slope * beyond], axis=-1)

    def moments(self, points: np.ndarray) -> list[Gaussian]:
        member, flat, gaussians = self.members[0], points.reshape(-1, points.shape[-1]), []
        reader, beyond = self._reader(flat, apart=not member.has_fixed_basis)
        for own in member.moments(points):
            template = self._columns.of(own)
            table = reader @ template.reshape(-1, template.shape[-1])
            if self._n_doubts:
                table = np.hstack([table, self._doubt(beyond).reshape(-1, 2)])
            table = table.reshape(*points.shape[:2], len(self.outputs), -1)
            gaussians.append(
                self.gaussian(*self._columns.moments(own, self.n_latents), own.log_weight, table)
            )
        return gaussians

    def mean_outputs(self, points: np.ndarray) -> np.ndarray:
        template = member_outputs(self.members[0], self.members[0].mean(points))
        return (self._reader(points, apart=True)[0] @ template.ravel()).reshape(len(points), -1)

    def sample(self, points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        member, (reader, beyond) = self.members[0], self._reader(points, apart=True)
        template = member_outputs(member, member.sample(points, count, rng))
        left_out = rng.standard_normal((count, len(points), member.discarded.shape[1]))
        template += left_out @ (member.outputs.scale[:, None] * member.discarded).T
        outputs = (reader @ template.reshape(count, -1).T).T.reshape(count, len(points), -1)
        return self.on_span(
            outputs + np.matvec(self._doubt(beyond), rng.standard_normal((count, len(points), 2)))
        )

    def covariances(self, points: np.ndarray) -> Iterator[Reducible]:
        # A vector cannot vary among the points, so it is read at their middle.
        member, reader = self.members[0], self._reader(np.median(points, axis=0, keepdims=True))[0]
        for own in member.covariances(points):
            vector = reader @ (member.outputs.scale[:, None] * own.vector)
            yield own._replace(vector=vector / self.outputs.scale[:, None])

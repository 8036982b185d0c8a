"""The forward model: all that the likelihood, the analyses and the plots know of a simulator.

An experiment at the inputs θ has the standardised outputs

    η(θ) = offset(θ) + B(θ) u + E ξ,    u ~ Σ_k weight_k(θ) N(mean_k(θ), covariance_k(θ)),    ξ ~ N(0, I)

Within each of the K Gaussians the latents u are independent of each other, and correlated across experiments. The
emulator of Higdon, Gattiker, Williams and Rightley (2008) has K = 1, no offset and a fixed B.
An exact simulator is all offset.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.inputs import InputSpace
from pymc_calib.data.outputs import OutputSpace
from pymc_calib.forward.limits import limits_of
from pymc_calib.gp.conditioned import covariance_root
from pymc_calib.gp.kernel import Features
from pymc_calib.storage.records import Record


class Gaussian(NamedTuple):
    """One of the K, for some sets of experiments. Either all K have an offset, or none has; and so with the basis."""

    mean: np.ndarray  # (latents, sets, experiments)
    covariance: np.ndarray  # (latents, sets, experiments, experiments)
    log_weight: np.ndarray | float = 0.0  # (sets,)
    offset: np.ndarray | None = None  # (sets, experiments, outputs)
    basis: np.ndarray | None = None  # (sets, experiments, outputs, latents), in place of the model's own B


class Marginal(NamedTuple):
    """One of the K, for each of some points on its own."""

    mean: np.ndarray  # (points, latents)
    variance: np.ndarray
    weight: np.ndarray | float = 1.0  # (points, 1)
    offset: np.ndarray | None = None  # (points, outputs)
    basis: np.ndarray | None = None  # (points, outputs, latents)


class Reducible(NamedTuple):
    """One latent's uncertainty that further runs could remove."""

    vector: np.ndarray  # (outputs, 1), standardised
    covariance: np.ndarray  # (points, points)
    run_variance: float  # what a run adds of its own
    level: float | None = None  # the fidelity of the runs that remove it, where there are several


class ForwardModel(ABC):
    """What a simulator gives at some points, and how surely.

    A subclass needs :meth:`moments` and :meth:`to_record`. That serves sampling, ``predict``, ``check``,
    ``log_likelihood``, ``history_match`` and an ``Emulator``. The methods from :meth:`adjoint` on are capabilities:
    each names what it serves, and raises ``NotImplementedError`` unless it is overridden.

    Attributes
    ----------
    inputs, outputs
        The spaces.
    features
        Turns inputs in the unit cube into the *points* that every method takes.
    basis, discarded
        B (outputs, latents) and E (outputs, any), standardised. Where B varies, this is a typical one.
    has_fixed_basis
        Whether no Gaussian has an offset or a basis of its own. B's columns are then orthogonal.
    hyper
        The rows of hyperparameters that a model may sample; none by default. With some, K is 1.
    has_adjoint
        Whether :meth:`adjoint` is offered, which takes a fixed basis. Otherwise gradients are central differences.
    has_gradients
        False if it must not be differenced either, being rough or costly.
    is_local
        Whether it predicts from the runs near the points, so that predicting many points at once is costly.
    interpolates_smoothly
        Whether its outputs are read between grid points smoothly, as its runs suggest, rather than linearly.
    numbers_per_point
        About how many numbers a prediction holds for each point, which limits the size of a batch.
    format_version
        The oldest version of a result's format that can hold its record.
    """

    hyper = np.empty((0, 0))
    has_fixed_basis = has_gradients = True
    has_adjoint = is_local = interpolates_smoothly = False
    numbers_per_point = 0
    format_version = 2

    def __init__(self, inputs: InputSpace, outputs: OutputSpace, basis: np.ndarray) -> None:
        self.inputs, self.outputs, self.basis = inputs, outputs, basis
        self.features = features_of(inputs, inputs.names)

    @cached_property
    def discarded(self) -> np.ndarray:
        return self.basis[:, :0]

    @cached_property
    def span(self) -> np.ndarray:
        """Orthogonal columns (outputs, any) that can express every prediction, but for E ξ."""
        return self.basis if self.has_fixed_basis else np.eye(len(self.outputs))

    @property
    def n_latents(self) -> int:
        return self.basis.shape[1]

    @property
    def n_components(self) -> int:
        """How many of the latents, the leading ones, are emulated."""
        return self.n_latents

    @property
    def options(self) -> Record:
        """The options of ``calibration_model`` that it was made with."""
        return {"n_components": self.n_components}

    @property
    def is_chosen(self) -> bool:
        """Whether it is the default emulator, which is fixed. Only with that may the likelihood be approximated."""
        return self.options.get("kernel") == "auto" and not self.options["asked"]["is_single"]

    @cached_property
    def limits(self) -> np.ndarray | None:
        """Where predictions are cut, as :func:`limits_of` gives it. Only a form that was chosen has any."""
        return limits_of(self.ensemble) if self.options.get("kernel") == "auto" else None

    def describe(self) -> list[str]:
        """Say what form it has, in a few plain phrases."""
        return [type(self).__name__]

    @abstractmethod
    def to_record(self) -> Record:
        """Return what rebuilds it, with the keys written out. ``kind`` is its recipe's name in ``RECIPES``."""

    @abstractmethod
    def moments(self, points: np.ndarray) -> Sequence[Gaussian]:
        """Return the K Gaussians, given the runs, for each set of ``points`` (sets, experiments, features)."""

    def moments_after(
        self, earlier: "ForwardModel", known: Sequence[Gaussian], points: np.ndarray
    ) -> Sequence[Gaussian]:
        """As :meth:`moments`, where those of ``earlier``, which differs only in ``hyper``, are ``known``."""
        return known if earlier is self else self.moments(points)

    def marginals(self, points: np.ndarray) -> Sequence[Marginal]:
        """Return the K Gaussians for each of ``points`` (n, features) on its own."""
        return as_marginals(self.moments(points[:, None]))

    def mean(self, points: np.ndarray) -> np.ndarray:
        """Return the mean at ``points`` (n, features), as weights (n, columns) on :attr:`span`."""
        marginals = self.marginals(points)
        return np.sum([own.weight * self._on_span(own.mean, *own[3:]) for own in marginals], axis=0)

    def sample(self, points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return joint draws at ``points`` (n, features), as weights (count, n, columns) on :attr:`span`."""
        gaussians, draws = self.moments(points[None]), np.empty((count, len(points), self.span.shape[1]))
        picks = rng.choice(len(gaussians), count, p=np.exp(np.hstack([own.log_weight for own in gaussians])))
        for pick, own in enumerate(gaussians):
            normal = rng.standard_normal((self.n_latents, (picks == pick).sum(), len(points)))
            latents = own.mean + normal @ covariance_root(own.covariance[:, 0]).mT
            draws[picks == pick] = self._on_span(np.moveaxis(latents, 0, -1), own.offset, own.basis)
        return draws

    def _on_span(
        self, latents: np.ndarray, offset: np.ndarray | None, basis: np.ndarray | None
    ) -> np.ndarray:
        if self.has_fixed_basis:
            return latents
        outputs = np.matvec(self.basis if basis is None else basis, latents) + (
            0.0 if offset is None else offset
        )
        return outputs @ self.span / (self.span**2).sum(axis=0)

    def seconds(self, n_experiments: int) -> float:
        """Estimate the time of :meth:`moments` for one set, from sizes alone: a clock would make draws unrepeatable."""
        return 0.0

    def sketch(self) -> "ForwardModel":
        """Return a quicker model of the same latents, whose moments are near these. It only guides a sampler."""
        return self

    def at(self, hyper: np.ndarray) -> "ForwardModel":
        """Return the same model at other hyperparameters."""
        return self

    def runs_logp(self) -> float:
        """Return the log density of its own runs, given ``hyper``; -inf if it cannot predict."""
        return 0.0

    def runs_gradient(self, row: int) -> np.ndarray:
        """Return the gradient of :meth:`runs_logp` in one row of ``hyper``."""
        self._lacks("differentiate its runs' density")

    def adjoint(
        self, points: np.ndarray, gradients: Sequence[Gaussian], *, hyper: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Carry ``gradients`` in the moments of one set, without its axis, back to its ``points`` (n, features).

        The second result is 0 or, with ``hyper``, the gradient in the hyperparameters, with that of
        :meth:`runs_logp` added. This serves gradient samplers.
        """
        self._lacks("give gradients")

    def at_point(self, point: np.ndarray, *, variance: bool, gradients: bool) -> np.ndarray | None:
        """Return (latents, mean or variance, value and then its gradient); 0 where it is not asked for.

        This is a quicker way to call an ``Emulator`` whose K is 1 and whose basis is fixed. None if there is none.
        """
        return None

    def roughly_at(self, point: np.ndarray) -> np.ndarray | None:
        """As :meth:`at_point` with all its parts, but the variance may be a little off. It steers trajectories."""
        return self.at_point(point, variance=True, gradients=True)

    @cached_property
    def ensemble(self) -> Ensemble:
        """The runs that it was fitted to."""
        self._lacks("show its runs")

    def example_curves(self) -> np.ndarray:
        """Return modelled outputs (runs, outputs), whichever order they came in. They show how to interpolate."""
        runs = self.ensemble
        return self.outputs.modelled(runs.outputs)[np.lexsort(runs.unit_design.T)]

    @cached_property
    def all_runs(self) -> Ensemble:
        """Those runs, after any of lower fidelities."""
        return self.ensemble

    @property
    def levels(self) -> list[float]:
        """The fidelities of :attr:`all_runs`, from the lowest."""
        return [self.ensemble._level]

    def with_runs_at(self, points: np.ndarray, level: float) -> "ForwardModel":
        """As :meth:`with_runs`, at one of the :attr:`levels`."""
        return self.with_runs(points)

    def with_runs(self, points: np.ndarray) -> "ForwardModel":
        """Return itself with further runs planned at ``points``. Only its variances hold, and not its mean."""
        self._lacks("take further runs")

    def covariances(self, points: np.ndarray) -> Iterator[Reducible]:
        """Yield what runs could remove among ``points``. With :meth:`with_runs`, this serves ``next_runs``."""
        self._lacks("say what further runs would gain")

    def realisation(self, points: np.ndarray, rng: np.random.Generator) -> "ForwardModel":
        """Return a simulator that the runs allow, as the mean given a draw at ``points``. It serves ``sensitivity``."""
        self._lacks("draw whole simulators")

    def correlations(self) -> np.ndarray:
        """Return ρ (latents, inputs), for ``plots.rho``."""
        self._lacks("give correlations")

    def variance_shares(self) -> np.ndarray:
        """Return each latent's share of the variance of the standardised runs, for ``plots.basis``."""
        self._lacks("split its runs' variance")

    def _lacks(self, what: str) -> NoReturn:
        raise NotImplementedError(f"This forward model, {type(self).__name__}, cannot {what}.")


def as_marginals(gaussians: Sequence[Gaussian]) -> list[Marginal]:
    """Read each set, of one experiment, as a point."""
    return [
        Marginal(
            own.mean[..., 0].T,
            own.covariance[..., 0, 0].T,
            np.exp(own.log_weight).reshape(-1, 1),
            *(None if part is None else part[:, 0] for part in (own.offset, own.basis)),
        )
        for own in gaussians
    ]


def features_of(inputs: InputSpace, names: Sequence[str]) -> Features:
    return Features([len(inputs.categories.get(name, ())) for name in names])

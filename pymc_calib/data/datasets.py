"""Small calibration problems with known answers."""

from dataclasses import dataclass
from importlib.resources import files

import pandas as pd

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.data.observations import Observations

__all__ = ["Problem", "ball_drop", "cosmology"]


@dataclass(frozen=True)
class Problem:
    """A calibration problem.

    Attributes
    ----------
    ensemble : Ensemble
        The simulator's runs.
    observations : Observations
        Synthetic measurements.
    truth : dict
        The values of the calibrated inputs from which the measurements were made.
    holdout : Ensemble or None
        Further runs, for testing an emulator.

    Examples
    --------
    >>> import pymc_calib as pmc
    >>> problem = pmc.datasets.ball_drop()
    >>> problem.ensemble.n_runs, len(problem.observations), problem.holdout
    (60, 39, None)
    """

    ensemble: Ensemble
    observations: Observations
    truth: dict[str, float]
    holdout: Ensemble | None

    def __repr__(self) -> str:
        held_out = [f"Holdout of {self.holdout.n_runs} runs"] if self.holdout is not None else []
        return "\n".join([repr(self.ensemble), repr(self.observations), f"Truth: {self.truth}", *held_out])


def cosmology() -> Problem:
    """Five cosmological parameters, from the matter power spectrum.

    Each of 128 runs, and of 32 held-out ones, gives log10 of today's power in Mpc³ at 80 wavenumbers ``k``
    between 0.01 and 1 per Mpc. They were computed with CAMB 2.0.5, using Takahashi's halofit, H0 = 70 and
    massless neutrinos. ``omega_m`` and ``omega_b`` are physical densities, Ωh². The 22 observations are
    synthetic, with Gaussian noise, and hardly constrain ``omega_b`` or ``w``.

    Examples
    --------
    >>> import pymc_calib as pmc
    >>> pmc.datasets.cosmology().ensemble.outputs.shape
    (128, 80)
    """
    field, units = _read("cosmology/observations.csv"), {"k": "1/Mpc", "output": "log₁₀ Mpc³"}
    return Problem(
        ensemble=_ensemble("cosmology", "k", units),
        observations=Observations(field["log10_power"], index=field["k"], sd=field["sd"]),
        truth={"omega_m": 0.1386, "omega_b": 0.0224, "n_s": 0.963, "w": -0.95, "sigma_8": 0.80},
        holdout=_ensemble("cosmology", "k", units, "holdout_"),
    )


def ball_drop() -> Problem:
    """Drag and gravity, from the time that light balls take to fall.

    Each of 60 runs gives the seconds to fall from 25 values of ``height``, from the closed form for
    quadratic drag. The ball's ``radius`` is a control. Four synthetic experiments have noise of sd 0.03 s,
    and a bias that the simulator lacks: 0.12 (height / 50)² (0.03 / radius).

    Examples
    --------
    >>> import pymc_calib as pmc
    >>> pmc.datasets.ball_drop().truth
    {'drag': 0.47, 'gravity': 9.81}
    """
    field = _read("ball_drop/observations.csv")
    units = {"radius": "m", "gravity": "m/s²", "height": "m", "output": "s"}
    return Problem(
        ensemble=_ensemble("ball_drop", "height", units),
        observations=Observations(
            field["time"], index=field["height"], sd=field["sd"], controls=field[["radius"]]
        ),
        truth={"drag": 0.47, "gravity": 9.81},
        holdout=None,
    )


def _read(path: str) -> pd.DataFrame:
    with files(__package__).joinpath("shipped", path).open("rb") as file:
        return pd.read_csv(file)


def _ensemble(folder: str, index_name: str, units: dict[str, str], prefix: str = "") -> Ensemble:
    outputs = _read(f"{folder}/{prefix}outputs.csv").rename_axis(columns=index_name)
    bounds = _read(f"{folder}/bounds.csv").set_index("input")
    return Ensemble(_read(f"{folder}/{prefix}design.csv"), outputs, bounds=bounds, units=units)

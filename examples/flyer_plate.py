"""Calibrate a strength model of aluminium 5083 against plate impacts.

The data are those of Walters et al. (J. Appl. Phys., 2018), as distributed in the examples of lanl/SEPIA under
its BSD 3-clause licence. They are not shipped here: give the folder that holds them.

    python examples/flyer_plate.py FOLDER --runs 200
"""

import argparse
import time
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd

import pymc_calib as pmc

SHOTS = (104, 105, 106)
VELOCITY_COLUMNS = [3, 5, 7, 9]
SIMULATED_TO_METRES_PER_SECOND = 1e4


def load(folder: Path, n_runs: int) -> tuple[pmc.Ensemble, pmc.Observations]:
    """Return the first runs and the measurements: four velocities from each of three shots."""

    def velocities(prefix: str) -> np.ndarray:
        tables = [pd.read_csv(folder / f"{prefix}{shot}S.csv") for shot in SHOTS]
        return np.hstack([table.iloc[:, VELOCITY_COLUMNS] for table in tables])

    design = pd.read_csv(folder / "Al.trial5.design.txt", sep=r"\s+")
    labels = [f"shot {shot}, velocity {count}" for shot in SHOTS for count in range(1, 5)]
    ensemble = pmc.Ensemble(
        design[:n_runs],
        SIMULATED_TO_METRES_PER_SECOND * velocities("features_cdf")[:n_runs],
        bounds={name: (column.min(), column.max()) for name, column in design.items()},
        index=labels,
        scale="overall",
    )
    measured = velocities("features_cdf_obs")[0]
    return ensemble, pmc.Observations(measured, index=labels, sd=np.sqrt(0.01 * measured))


def main() -> None:
    parser = argparse.ArgumentParser(description="Calibrate the flyer plate.")
    parser.add_argument("folder", type=Path, help="the folder with Al.trial5.design.txt and the features")
    parser.add_argument("--runs", type=int, default=1000, help="how many of the 1,000 runs to use")
    arguments = parser.parse_args()

    started = time.monotonic()
    ensemble, observations = load(arguments.folder, arguments.runs)
    model = pmc.calibration_model(ensemble, observations, n_components=11)
    idata = pmc.sample(model, random_seed=1)
    print(az.summary(idata, var_names=list(ensemble.bounds))[["mean", "sd", "ess_bulk", "r_hat"]])
    print(f"{ensemble.n_runs} runs took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()

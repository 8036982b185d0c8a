"""Calibrate five cosmological parameters against a noisy matter power spectrum.

python examples/demo.py
"""

from pathlib import Path

import arviz as az

import pymc_calib as pmc

FOLDER = Path("demo_output")


def main() -> None:
    problem = pmc.datasets.cosmology()
    print(problem.ensemble, problem.observations, sep="\n", flush=True)

    model = pmc.calibration_model(problem.ensemble, problem.observations)
    idata = pmc.sample(model, draws=500, random_seed=1)

    summary = az.summary(idata, var_names=list(problem.truth), ci_prob=0.9, round_to="none")
    summary.insert(0, "truth", problem.truth)
    table = summary[["truth", "mean", "sd", "eti90_lb", "eti90_ub", "ess_bulk", "r_hat"]]
    print(table.to_string(float_format="{:.4f}".format, formatters={"ess_bulk": "{:.0f}".format}))

    FOLDER.mkdir(exist_ok=True)
    pmc.plots.corner(idata, truth=problem.truth)[0, 0].figure.savefig(FOLDER / "corner.png")
    pmc.plots.prediction(idata)[0, 0].figure.savefig(FOLDER / "fit.png")
    idata.to_netcdf(FOLDER / "cosmology.nc")
    print(f"Saved corner.png, fit.png and cosmology.nc in {FOLDER}/")


if __name__ == "__main__":
    main()

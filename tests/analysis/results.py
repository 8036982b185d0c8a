"""Results with chosen draws, made without sampling."""

import numpy as np
import xarray as xr


def result_at(model, **draws):
    """Return a result of one chain. Each variable's draws lie along its first axis."""
    posterior = xr.Dataset(
        {
            name: (["chain", "draw", *(f"{name}_{axis}" for axis in range(1, np.ndim(own)))], np.array([own]))
            for name, own in draws.items()
        }
    )
    posterior = posterior.assign_coords(chain=[0], draw=np.arange(posterior.sizes["draw"]))
    data = {
        own.name: xr.DataArray(own.get_value()).rename(dim_0=f"{own.name}_rows")
        for own in model.data_vars
        if own.ndim
    }
    return xr.DataTree.from_dict({"posterior": posterior, "constant_data": xr.Dataset(data)})


def result_of_case(case, n_draws):
    """Return a result with random draws for one of ``tests.problems``, and each draw as the oracle takes it."""
    rng = np.random.default_rng(1)
    draws = [(case.random_hyper(rng), rng.random(case.n_parameters)) for _ in range(n_draws)]
    stacked = {name: np.array([hyper[name] for hyper, _ in draws]) for name in draws[0][0]}
    variables = {
        f"calib_{name}_precision": stacked[name] for name in ("weight", "nugget", "residual", "noise")
    }
    variables |= {f"t{at}": [theta[at] for _, theta in draws] for at in range(case.n_parameters)}
    variables |= {
        "calib_log_beta": np.log(stacked["beta"]),
        "calib_discrepancy_log_beta": np.log(stacked["bias_beta"]),
        "calib_discrepancy_precision": stacked["bias"],
    }
    return result_at(case.model(), **variables), draws

#!/usr/bin/env bash
# Installs the last commit as a wheel, an sdist and a git URL, outside the checkout, and runs a calibration with each.
#
#     tests/check_packaging.sh python3.12 python3.13
#
# The first Python gets exactly the lower bounds in pyproject.toml, and the second the newest versions.
# Run as root, the read-only trial runs as the user nobody, who must be able to read the second Python.
set -euo pipefail

lowest_python=${1:?name the Python for the lower bounds}
newest_python=${2:?name the Python for the newest versions}
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
export PYTENSOR_FLAGS="base_compiledir=$work/pytensor" NUMBA_CACHE_DIR="$work/numba"
unset PYTHONDONTWRITEBYTECODE PYTHONPATH

chmod a+rx "$work"
git clone --quiet "$checkout" "$work/source"
"$lowest_python" -m venv "$work/lowest"
"$newest_python" -m venv "$work/newest"
cd "$work"

cat > calibrate.py <<'PYTHON'
import importlib.util

import pymc_calib as pmc

assert "site-packages" in pmc.__file__, pmc.__file__
assert not any(importlib.util.find_spec(name) for name in ("dask", "nutpie"))
assert all(getattr(pmc, name) is not None for name in pmc.__all__)
problem = pmc.datasets.ball_drop()
model = pmc.calibration_model(
    problem.ensemble, problem.observations, n_components=2, discrepancy=pmc.Discrepancy.kernels(4)
)
pmc.sample(model, draws=100, tune=100, chains=2, random_seed=1, progressbar=False).to_netcdf("result.nc")
PYTHON

cat > reopen.py <<'PYTHON'
import arviz as az
import numpy as np
import xarray as xr

import pymc_calib as pmc

idata, observations = xr.open_datatree("result.nc"), pmc.datasets.ball_drop().observations
error = pmc.predict(idata, random_seed=1).reality.mean(("chain", "draw")) - observations.values
assert np.sqrt(np.mean(error**2)) < 2 * observations.sd.mean(), error
assert len(az.summary(idata, var_names=["drag", "gravity"])) == 2
pmc.plots.prediction(idata)[0, 0].figure.savefig("fit.png")
PYTHON

cat > pin_lower_bounds.py <<'PYTHON'
import tomllib
from pathlib import Path

settings = tomllib.loads(Path("source/pyproject.toml").read_text())
for requirement in settings["project"]["dependencies"] + settings["build-system"]["requires"]:
    print(requirement.split(",")[0].replace(">=", "=="))
PYTHON

install() {
    "$work/$1/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check "${@:2}"
}

# Numba's cache goes by the source's date, so a fixed one spares all but the first compilation.
reinstall() {
    rm -rf "$work/$1"/lib/python*/site-packages/pymc_calib*
    install "$1" "$2"
    touch -c -r "$work/calibrate.py" "$work/$1"/lib/python*/site-packages/pymc_calib/gp/*.py
}

# The arguments are the command that starts Python.
run_main_job() (
    folder=$(mktemp -d "$work/job.XXXXXX")
    chmod a+rwx "$folder"
    cd "$folder"
    "$@" "$work/calibrate.py"
    "$@" "$work/reopen.py"
)

lowest/bin/python pin_lower_bounds.py > lower_bounds.txt
install lowest --requirement lower_bounds.txt build hypothesis pytest
lowest/bin/python -m build --no-isolation --outdir dist source > build.log

for environment in newest lowest; do
    for package in dist/*.whl dist/*.tar.gz "git+file://$work/source"; do
        reinstall $environment "$package"
        run_main_job "$work/$environment/bin/python"
        echo "passed: $package, with the $environment versions, on $($environment/bin/python --version)"
    done
done

reinstall newest dist/*.whl
chmod -R a+rX,a-w newest ./*.py
mkdir --mode=777 home
as_user=(env -u PYTENSOR_FLAGS -u NUMBA_CACHE_DIR -u XDG_CACHE_HOME -u XDG_CONFIG_HOME HOME="$work/home")
if [ "$(id -u)" = 0 ]; then
    as_user+=(setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups)
fi
run_main_job "${as_user[@]}" "$work/newest/bin/python"
find home -name 'loops.*.nbi' | grep . > /dev/null
echo "passed: a read-only install, with Numba's cache in the user's home"

mkdir suite
cp -r source/tests suite
(cd suite && ../lowest/bin/python -m pytest --quiet tests/data tests/gp)
echo "passed: tests/data and tests/gp, with" $(cat lower_bounds.txt)

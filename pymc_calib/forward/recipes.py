"""Recipes make forward models from runs, and rebuild them from records."""

from pkgutil import resolve_name
from typing import Protocol

from pymc_calib.data.ensemble import Ensemble
from pymc_calib.forward.exact import ExactSimulator
from pymc_calib.forward.model import ForwardModel
from pymc_calib.storage.records import Record

# "module:class", by the ``kind`` in a record. Any but the first two is chosen by ``kernel=``, and is made from
# the first, which carries the user's other options.
RECIPES = {
    "gp": "pymc_calib.forward.gp_recipe:GPRecipe",
    "levels": "pymc_calib.forward.levels:LevelsRecipe",
    "auto": "pymc_calib.forward.auto:AutoRecipe",
    "aligned": "pymc_calib.forward.aligned:AlignedRecipe",
    "regimes": "pymc_calib.forward.regimes:RegimesRecipe",
}
# "module:function" of each screen that ``kernel="auto"`` tries. It takes the runs and an inner recipe, and must be
# cheap. It returns None, or a dataclass with ``fit`` that holds the inner recipe as ``inner``. That is kept if it wins
# in cross-validation, and its ``inner`` is then replaced by a better and slower one.
SCREENS = ["pymc_calib.forward.aligned:screen", "pymc_calib.forward.regimes:screen"]


class Recipe(Protocol):
    """One way to emulate."""

    def fit(self, runs: Ensemble) -> ForwardModel:
        """Return the forward model of these runs, in their spaces."""

    @staticmethod
    def restore(record: Record, /) -> ForwardModel:
        """Invert the ``to_record`` of what :meth:`fit` returns."""


def restore(record: Record) -> ForwardModel:
    """Rebuild a forward model. The Gaussian process emulator's record has no ``kind``."""
    if (kind := record.get("kind", "gp")) == "exact":  # It is made from no runs, so it has no recipe.
        return ExactSimulator.restore(record)
    if kind not in RECIPES:
        raise ValueError(
            f"This version of pymc_calib cannot rebuild a forward model of kind {kind!r}. Upgrade it."
        )
    return resolve_name(RECIPES[kind]).restore(record)

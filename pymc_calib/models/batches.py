"""The parameters of experiments that came in several calls, and share only some of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import pymc as pm
import pytensor.tensor as pt

from pymc_calib.data.constraints import Constraint
from pymc_calib.models.distributions import Tensor
from pymc_calib.models.fit import EARLIER
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.models.parameters import Shared, add_parameters, rows_of_batches
from pymc_calib.models.region import Region
from pymc_calib.storage.records import Record


@dataclass(frozen=True)
class Batch:
    """Consecutive experiments, with ``given`` as their ``parameters=``.

    ``keys`` has, by input, the variable of the earlier result that it stands for. Inputs of one key share a variable.
    """

    given: Any
    keys: Mapping[str, str] = field(default_factory=dict)
    count: int = 0
    stated: Constraint = field(default_factory=Constraint)


@dataclass(frozen=True)
class Batches:
    """All of one calibration's. The ``first`` has the experiments that the ``later`` leave, and the reported names.

    ``known`` gains each key's variable as it is added, and all the calibrations of a model have the same. The
    ``note`` says how an earlier result enters.
    """

    first: Batch
    later: Sequence[Batch] = ()
    known: dict[str, Shared] = field(default_factory=dict)
    note: str = ""

    def add(
        self, model: pm.Model, observed: ObservationModel, region: Region
    ) -> tuple[Tensor, Record, Record]:
        """As :func:`add_parameters`. The record lists any later ``batches``, and the origins are those of all."""
        first, *later = rows_of_batches([own.count for own in self.later], observed.n_experiments)
        points, stored, origins = self._add(
            model, _part(observed, first) if later else observed, self.first, region
        )
        all_points, all_origins = [points], [origins]
        for batch, rows in zip(self.later, later, strict=True):
            with inner_model(model) as inner:
                points, own, origins = self._add(
                    inner, _part(observed, rows), batch, Region(batch.stated, region.found)
                )
            stored.setdefault("batches", []).append(
                {"count": batch.count, "parameters": own["parameters"], "stated": batch.stated.conditions}
            )
            all_points.append(points)
            all_origins.append(origins)
        return (
            pt.concatenate(all_points) if later else points,
            stored,
            {"batches": all_origins, "note": self.note},
        )

    def _add(
        self, model: pm.Model, observed: ObservationModel, batch: Batch, region: Region
    ) -> tuple[Tensor, Record, Record]:
        shared = {name: self.known[key] for name, key in batch.keys.items() if key in self.known}
        points, stored, origins = add_parameters(
            model, observed, batch.given | shared if shared else batch.given, region
        )
        for name, key in batch.keys.items():
            sources = stored["parameters"] | stored.get("region", {}).get("emulated", {})
            variable = model.root.named_vars[sources[name]]
            self.known.setdefault(key, Shared(variable, stored["prior_draws"].get(name)))
        return points, stored, origins


def inner_model(model: pm.Model) -> pm.Model:
    """Return a new model within the enclosing one, for what belongs to an earlier result alone."""
    names = (EARLIER if number == 1 else f"{EARLIER}_{number}" for number in count(1))
    taken = model.root.named_vars
    return pm.Model(
        next(own for own in names if not any(key.startswith(f"{model.name_for(own)}::") for key in taken))
    )


def _part(observed: ObservationModel, rows: slice) -> ObservationModel:
    """Return a model that has only some of the experiments' controls. Its entries are not to be used."""
    aligned = observed.aligned
    own = replace(
        aligned, experiment_labels=aligned.experiment_labels[rows], unit_controls=aligned.unit_controls[rows]
    )
    return replace(observed, aligned=own)

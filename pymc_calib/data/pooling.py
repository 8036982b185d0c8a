"""Two sets of observations as one, and the entries that both of them hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from scipy.special import bdtrc

from pymc_calib.data.alignment import AlignedObservations
from pymc_calib.data.index import OutputIndex
from pymc_calib.data.names import match_names
from pymc_calib.data.observations import Observations

_CHANCE = 0.003  # Equal values are repeats if measuring again would give so many less often than this.
_FEWEST_DISTINCT = 3  # So many different values never all come again in order.
_MOST_DECIMALS = 14
_ROUNDER = 30  # A value that ends two digits early was probably set, and not measured.
_RARE = 0.1  # With fewer ties expected of a value, one that comes twice in a set is a limit.
_SAME_CONTROLS = 7  # Decimals of the unit cube: single precision moves a setting by less.


def pooled(
    new: tuple[Observations, AlignedObservations],
    old: tuple[Observations, AlignedObservations],
    is_kept: np.ndarray,
    n_alike: int,
) -> Observations:
    """Return the ``new`` entries, and after them the ``old`` ones that are kept. Both are aligned on one simulator.

    Noise groups of one name become one. So do experiments, among the first ``n_alike`` old ones.
    """
    (first, placed), (second, before) = new, old
    rows = np.searchsorted(first.kept, placed.kept), np.searchsorted(second.kept, before.kept[is_kept])
    pairs = list(zip((first, second), rows, strict=True))
    labels, experiment_of = _experiments(placed, before, n_alike)
    experiments, experiment = np.unique(
        np.append(placed.experiment, experiment_of[before.experiment[is_kept]]), return_inverse=True
    )
    group, groups = pd.factorize(
        pd.Series(
            [own.noise_group_labels[code] for own, at in pairs for code in own.noise_group[at]], dtype=object
        )
    )
    index, more = placed.index.to_record(), before.index.take(is_kept).to_record()
    columns = zip(index["names"], index["columns"], more["columns"], strict=True)
    controls = pd.concat([_controls(own, placed.control_names).iloc[at] for own, at in pairs])
    sds = [own.sd[at] for own, at in pairs if own.sd is not None]
    has_cov = first.cov is not None or second.cov is not None
    return Observations._of(
        values=np.concatenate([own.values[at] for own, at in pairs]),
        index=OutputIndex({name: np.append(own, other) for name, own, other in columns}),
        sd=np.concatenate(sds) if len(sds) == len(pairs) else None,
        cov=block_diag(*(_covariance(own, at) for own, at in pairs)) if has_cov else None,
        nu=first.nu,
        kept=np.append(placed.kept, first.kept.max() + 1 + np.arange(len(rows[1]))),
        experiment=experiment,
        experiment_labels=_of_one_kind([labels[code] for code in experiments]),
        noise_group=group,
        noise_group_labels=_of_one_kind(list(groups)),
        value_labels=None,
        slot=pd.Series(experiment).groupby(experiment).cumcount().to_numpy(),
        experiment_size=np.bincount(experiment)[experiment],
        _controls=controls.to_dict("list"),
        _units=first._units.joined(second._units),
    )


def _controls(observations: Observations, names: Sequence[str]) -> pd.DataFrame:
    """Return them in the design's spelling."""
    controls = observations.controls
    return controls.set_axis([names[at] for at in match_names(controls.columns, names)], axis=1)


def _covariance(observations: Observations, rows: np.ndarray) -> np.ndarray:
    if observations.cov is None:
        assert observations.sd is not None
        return np.diag(observations.sd[rows] ** 2)
    return observations.cov[np.ix_(rows, rows)]


def _of_one_kind(labels: list[Any]) -> tuple[Any, ...]:
    return tuple(map(str, labels) if any(isinstance(own, str) for own in labels) else labels)


def _settings(aligned: AlignedObservations) -> list[tuple[float, ...]]:
    return [*map(tuple, aligned.unit_controls.round(_SAME_CONTROLS).tolist())]


def _is_labelled(aligned: AlignedObservations) -> bool:
    """Without labels, experiments are numbered, and each has controls of its own."""
    count = len(aligned.experiment_labels)
    return aligned.experiment_labels != tuple(range(count)) or len(set(_settings(aligned))) < count


def _experiments(
    new: AlignedObservations, old: AlignedObservations, n_alike: int
) -> tuple[list[Any], np.ndarray]:
    """Return the labels of all the experiments, and each old one's position among them."""
    has_labels = _is_labelled(new) or _is_labelled(old)
    new_keys, old_keys = (
        [
            (label if has_labels else None, at)
            for label, at in zip(own.experiment_labels, _settings(own), strict=True)
        ]
        for own in (new, old)
    )
    labels, known, positions = list(new.experiment_labels), {key: at for at, key in enumerate(new_keys)}, []
    taken = set(map(str, labels))
    for at, (label, _) in enumerate(old_keys):
        if at < n_alike and old_keys[at] in known:
            positions.append(known[old_keys[at]])
            continue
        own = label if has_labels else len(labels)
        while str(own) in taken:
            own = f"earlier {own}"
        positions.append(len(labels))
        labels.append(own)
        taken.add(str(own))
    return labels, np.array(positions)


def places_of(new: AlignedObservations, old: AlignedObservations) -> list[np.ndarray]:
    """Give the entries of each a number, which is the same where one could be the other, given again."""
    tables = [
        np.column_stack(
            [own.index.series, own.index.coordinates, own.unit_controls[own.experiment].round(_SAME_CONTROLS)]
        )
        for own in (new, old)
    ]
    codes = np.unique(np.vstack(tables), axis=0, return_inverse=True)[1]
    return np.split(codes, [len(tables[0])])


def are_told_apart(new: Observations, old: Observations) -> bool:
    """Whether the user has given the new experiments names that none of the old ones has."""
    labels = new.experiment_labels
    return all(isinstance(own, str) for own in labels) and not set(labels) & set(old.experiment_labels)


def repeats(
    new: np.ndarray, old: np.ndarray, noise: float | None, places: Sequence[Any] = (0, 0)
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the values that come in both, at the same ``places``: none if chance explains them.

    Counts and rounded values may well be equal by chance, so then it takes many, in order. ``noise`` is a typical sd.
    """
    if any((own.astype(np.float32) == own).all() for own in (new, old)):
        # One of them may have been saved in single precision. Through text, a rounded value is round again.
        new, old = (own.astype(np.float32).astype(str).astype(float) for own in (new, old))
    values = np.append(new, old)
    tie, special = _chance_of_a_tie(new, old, noise)
    tables = [pd.DataFrame({"value": own, "place": at}) for own, at in zip((new, old), places, strict=True)]
    counts = pd.concat([own["place"].value_counts() for own in tables], axis=1).dropna().to_numpy()
    n_pairs, found = int(counts.min(axis=1, initial=len(values)).sum()), np.empty((2, 0), dtype=int)
    # The values at a place are paired from the first, from the last, and in any order.
    for keys, ascending, chance in (
        (["place"], True, tie),
        (["place"], False, tie),
        (["place", "value"], True, min(1.0, tie * counts.max(initial=0))),
    ):
        first, second = (
            own.assign(turn=own.groupby(keys).cumcount(ascending=ascending)).reset_index() for own in tables
        )
        equal = first.merge(second, on=["place", "value", "turn"])
        is_whole = len(equal) == len(new) == len(old) and np.array_equal(new, old)
        is_plain = is_whole and len(np.unique(new)) >= _FEWEST_DISTINCT
        telling = int((~equal["value"].isin(special)).sum())
        if len(equal) > found.shape[1] and (is_plain or bdtrc(telling - 1, n_pairs, chance) < _CHANCE):
            found = equal[["index_x", "index_y"]].to_numpy().T
    return found[0], found[1]


def _chance_of_a_tie(new: np.ndarray, old: np.ndarray, noise: float | None) -> tuple[float, np.ndarray]:
    """Return the chance that two measurements are equal; and the values that tie far more often, as limits do."""
    values = np.append(new, old)
    steps, distinct = _last_digits(values), np.unique(values)
    noise = noise or (np.diff(distinct).min() if len(distinct) > 1 else abs(distinct[0]) or 1.0)
    tie = min(1.0, (step := float(np.median(steps))) / (2 * np.sqrt(np.pi) * noise))
    special = [values[steps > _ROUNDER * step]]
    for own, counts in (np.unique(each, return_counts=True) for each in (new, old)):
        if tie * counts.sum() < _RARE:
            special.append(own[counts > 1])
        else:
            total = int(counts.sum())
            tie = max(tie, float(counts @ (counts - 1)) / max(total * (total - 1), 1))
    return tie, np.concatenate(special)


def _last_digits(values: np.ndarray) -> np.ndarray:
    """Return the step of each value's last digit. A zero counts as a whole number."""
    sizes = 10.0 ** np.floor(np.log10(np.abs(np.where(values == 0, 1.0, values))))
    steps = sizes * 10.0**-_MOST_DECIMALS
    for decimals in range(_MOST_DECIMALS - 2, -1, -1):
        is_whole = np.abs(values / sizes - (values / sizes).round(decimals)) < 1e-14
        steps = np.where(is_whole, sizes * 10.0**-decimals, steps)
    return steps

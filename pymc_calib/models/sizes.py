"""Refusing a calibration that would not fit in memory, or would take days."""

from pymc_calib.data.messages import warn
from pymc_calib.data.observations import Observations
from pymc_calib.models.observation_model import ObservationModel
from pymc_calib.storage.limits import TimeLimitError, check_fits_in_memory

# A chain takes tens of thousands of densities. So with the first of these estimated seconds for each it takes hours,
# and with the second days. The second is one factor of 10,000 rows.
_SLOW, _SLOWEST = 0.3, 10.0
# A trajectory through parameters that differ by experiment takes about this many times the work of other moves.
_LEAPS = 10
_NUMBERS_IF_CONDENSED = 3000  # For each observation, with the most inducing entries that many of them get.
_NUMBERS_PER_OBSERVATION, _NUMBERS_PER_PAIR, _MOST_APART = 400, 10, 10_000
_FEWER = "Average neighbouring observations or experiments with like controls, or calibrate them in batches."


def check_observations(observations: object, *, is_emulated: bool) -> None:
    """Refuse, before any run is fitted or call made, what no form of the model could hold."""
    if not isinstance(observations, Observations):
        return
    count, n_experiments = len(observations), len(observations.experiment_labels)
    if is_emulated:  # Beyond so many experiments, they can only be condensed.
        size = count * (_NUMBERS_IF_CONDENSED if n_experiments > _MOST_APART else _NUMBERS_PER_OBSERVATION)
    else:  # Choosing the errors links every pair of experiments.
        size = count * _NUMBERS_PER_OBSERVATION + _NUMBERS_PER_PAIR * n_experiments**2
    check_fits_in_memory(size, _described(count, n_experiments), _FEWER)


def _described(count: int, n_experiments: int) -> str:
    return f"A calibration of {count:,} observations" + f" in {n_experiments:,} experiments" * (
        n_experiments > 1
    )


def check_apart(observed: ObservationModel, *, are_shared: bool = True) -> None:
    """Check a model whose experiments are not condensed. Their parameters ``are_shared``, or some differ."""
    forward, aligned, count, n_rows = (
        observed.forward,
        observed.aligned,
        observed.n_experiments,
        observed.n_rows,
    )
    what = _described(len(aligned.values), count)
    size = 6.0 * n_rows**2 + observed.n_latents * (3.0 * count**2 + 4.0 * len(aligned.values))
    seconds = 1e-11 * n_rows**3
    if not observed.is_plain:
        size, seconds = size + 4.0 * observed.errors.numbers_per_set, observed.errors.seconds
    if not are_shared and forward.n_latents:
        is_differenced = not (forward.has_adjoint and observed.is_normal)
        seconds *= _LEAPS * (count if is_differenced else 1)
    remedy = _remedy(observed, are_shared=are_shared)
    check_fits_in_memory(size, what, remedy)
    if seconds > _SLOWEST:
        raise TimeLimitError(
            f"{what} would take about {seconds:,.0f} s for each move, and days in all. {remedy}"
        )
    if seconds > _SLOW:
        warn(f"{what} takes about {seconds:.1f} s for each move, and hours in all. {remedy}")


def _remedy(observed: ObservationModel, *, are_shared: bool) -> str:
    if observed.aligned.cov is not None and not observed.is_plain:
        return (
            "With a discrepancy process, cov is factored at every move. Give sd in its place, which leaves the "
            "correlation to the process; or pass discrepancy=None; or average neighbouring observations."
        )
    if not are_shared:
        return (
            "Experiments are condensed only if they share all their parameters. Let a discrepancy stand for what "
            "differs between them, or calibrate them in batches."
        )
    if observed.n_experiments == 1 or not observed.forward.n_latents:
        return "Average nearby observations or experiments with like controls, or give a discrepancy fewer shapes."
    if not observed.forward.is_chosen:
        return (
            "Only the default emulator condenses many experiments, so leave out kernel, hyperparameters='sampled' and "
            "the emulator's priors. Or lower n_components, or average experiments with like controls."
        )
    return (
        "Experiments are condensed only with up to 12 noise groups, and one regime in the runs. Use fewer noise "
        "groups, keep to one regime's runs, lower n_components, or average experiments with like controls."
    )


def check_condensed(observed: ObservationModel) -> None:
    count = len(observed.aligned.values)
    size = count * (_NUMBERS_IF_CONDENSED + 4 * observed.forward.span.shape[1])
    check_fits_in_memory(size, _described(count, observed.n_experiments), _FEWER)

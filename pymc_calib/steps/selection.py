"""Choosing the fastest valid steps for a model."""

from collections.abc import Sequence

import pymc as pm
from pymc.sampling.mcmc import assign_step_methods, instantiate_steppers
from pymc.step_methods.compound import BlockedStep, CompoundStep, flatten_steps
from pytensor.graph.basic import Variable

from pymc_calib.models.abc.learned import learned_terms
from pymc_calib.models.abc.likelihoods import abc_terms
from pymc_calib.models.likelihood import likelihood_terms
from pymc_calib.simulators.simulator import simulators_behind
from pymc_calib.steps.calibration import CalibrationStep, LearnedStep
from pymc_calib.steps.one_at_a_time import OneAtATimeMetropolis

type Step = BlockedStep | CompoundStep

_MOST_WITH_JACOBIAN = 20


def default_steps(
    model: pm.Model, *, given: Step | Sequence[Step] | None = None, saved: Sequence[str] = ()
) -> list[BlockedStep]:
    """Return the steps ``given``, flattened, then steps for the free variables that they leave out.

    ``saved`` describes the steps of a checkpoint, which goes on with the black-box step that it began with.
    """
    steps = _checked(given, model)
    covered = {variable for step in steps for variable in step.vars}
    remaining = [variable for variable in model.value_vars if variable not in covered]
    if not remaining:
        return steps
    return steps + (_our_steps(model, remaining, saved) or _pymc_steps(model, steps))


def _checked(given: Step | Sequence[Step] | None, model: pm.Model) -> list[BlockedStep]:
    steps = []
    for step in [] if given is None else given if isinstance(given, Sequence) else [given]:
        if not isinstance(step, BlockedStep | CompoundStep):
            raise TypeError(
                f"`step` takes step objects, such as pmc.OneAtATimeMetropolis(model=model), not {step!r}."
            )
        steps += flatten_steps(step)
    for step in steps:
        if strangers := [variable.name for variable in step.vars if variable not in model.value_vars]:
            raise ValueError(
                f"{type(step).__name__} was built for another model (its variables: {', '.join(strangers)}). "
                "Build the step with `model=` set to the model that you sample."
            )
    return steps


def _our_steps(model: pm.Model, variables: list[Variable], saved: Sequence[str]) -> list[BlockedStep]:
    if abc_terms(model):
        # Imported only for its own models, which shortens the others' way to the first draw.
        from pymc_calib.steps.abc.hamiltonian import HamiltonianABC

        return [HamiltonianABC(variables, model=model)]
    if likelihood_terms(model):
        return [CalibrationStep(variables, model=model)]
    simulators = simulators_behind([model.logp()])
    if learned_terms(model) and not simulators:
        return [LearnedStep(variables, model=model)]
    # Finite differences would cost NUTS several calls a gradient, and are wrong for rounded outputs. Even with
    # Jacobians it seeks no modes, so it is left only the models that are too large for a mixture.
    lacks_jacobian = any(simulator.jacobian is None for simulator in simulators)
    began_otherwise = bool(saved) and not saved[-1].startswith("BlackBoxStep(")
    if lacks_jacobian or (
        simulators and not began_otherwise and _size(model, variables) <= _MOST_WITH_JACOBIAN
    ):
        from pymc_calib.steps.black_box.step import BlackBoxStep

        began_singly = bool(saved) and saved[-1].startswith(f"{OneAtATimeMetropolis.stored_name}(")
        if not began_singly and (step := BlackBoxStep(variables, model=model))._has_few_inputs():
            return [step]
        return [OneAtATimeMetropolis(variables, model=model)]
    return []


def _size(model: pm.Model, variables: list[Variable]) -> int:
    point = model.initial_point(random_seed=0)
    return sum(point[own.name].size for own in variables)


def _pymc_steps(model: pm.Model, given: list[BlockedStep]) -> list[BlockedStep]:
    _, selected = assign_step_methods(model, given)
    built = instantiate_steppers(model, [], selected)
    return flatten_steps(CompoundStep(built) if isinstance(built, list) else built)

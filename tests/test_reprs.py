"""What a user sees on printing an object."""

import pymc_calib as pmc


def test_priors_show_only_what_was_replaced():
    assert repr(pmc.Priors()) == "Priors()"
    assert repr(pmc.Priors(discarded_components=False)) == "Priors(discarded_components=False)"
    assert "noise_precision" in repr(pmc.Priors(noise_precision=1.0))


def test_a_problem_shows_each_of_its_parts():
    starts = [line.split()[0] for line in repr(pmc.datasets.cosmology()).splitlines() if line[0] != " "]
    assert starts == ["Ensemble", "Observations(22", "Truth:", "Holdout"]

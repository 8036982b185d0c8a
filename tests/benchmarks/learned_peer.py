"""The package sbi on two_moons, from 10,000 calls: python tests/benchmarks/learned_peer.py FOLDER

FOLDER is that of `learned.py`. Run this in an environment of its own, with sbi and scikit-learn. The method is
truncated sequential posterior estimation with a spline flow, in two rounds, and otherwise sbi's defaults.
"""

import importlib
import sys
import time
from unittest import mock

import numpy as np
import torch
from sbi.inference import NPE
from sbi.utils import BoxUniform, RestrictedPrior, get_density_thresholder

if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    sys.modules["pymc"] = mock.Mock()  # Only the tasks' priors need it.
    problems = importlib.import_module("stochastic")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rng, started = np.random.default_rng(0), time.process_time()
    proposal = prior = BoxUniform(-torch.ones(2), torch.ones(2))
    observed = torch.tensor(problems.load("two_moons", "observation"), dtype=torch.float32)
    inference = NPE(prior, density_estimator="nsf", show_progress_bars=False)
    for is_last in (False, True):
        thetas = proposal.sample((5000,))
        outputs = torch.tensor(problems.two_moons(thetas.numpy(), rng), dtype=torch.float32)
        inference.append_simulations(thetas, outputs).train(force_first_round_loss=True)
        posterior = inference.build_posterior().set_default_x(observed)
        if not is_last:
            is_inside = get_density_thresholder(posterior, 1e-3, num_samples_to_estimate_support=20_000)
            proposal = RestrictedPrior(prior, is_inside, sample_with="rejection")
    draws = posterior.sample((2000,), show_progress_bars=False).numpy()
    seconds = time.process_time() - started
    print(
        f"c2st {problems.c2st(problems.load('two_moons', 'reference'), draws):.3f} in {seconds:.0f} CPU seconds"
    )

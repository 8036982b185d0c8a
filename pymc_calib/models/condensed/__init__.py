"""Many experiments that share their parameters, at a cost that is linear in their number."""

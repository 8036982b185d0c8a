"""Steps for models whose likelihood is estimated from runs of a stochastic simulator."""

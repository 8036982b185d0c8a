"""A density of a simulator's outputs given its inputs, learnt from its runs. Arrays in, arrays out."""

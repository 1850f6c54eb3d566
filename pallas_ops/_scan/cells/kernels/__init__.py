"""The loops over time for a cell that comes from a user's step. All else is the engine's: see `_rnn/kernels`."""

"""What the Flax and Equinox modules share. Only `flax_rnn.py` imports one of those libraries."""

"""What the Flax and Equinox modules share. Nothing here imports those libraries."""

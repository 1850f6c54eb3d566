"""The comparison that `python -m pallas_ops.check` makes."""

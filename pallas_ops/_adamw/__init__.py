"""AdamW over all the leaves of a pytree at once."""

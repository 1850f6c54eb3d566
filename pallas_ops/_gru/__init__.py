"""The whole-sequence GRU."""

"""Pooling: the mean or the maximum of fixed or adaptive windows, over one to three axes."""

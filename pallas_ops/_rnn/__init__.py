"""Whole-sequence recurrent layers: one engine, and a file for each cell."""

"""The demo. It uses the public functions only."""

"""Puts our convolution in the place of lax's, in a function that is not ours to edit."""

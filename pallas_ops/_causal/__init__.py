"""The short causal convolution of language models."""

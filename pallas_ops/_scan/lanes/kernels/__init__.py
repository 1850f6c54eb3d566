"""The forward and the backward kernel of a loop over lanes. Importing them imports Pallas."""

"""Mixes a model with its neighbors, bucket by bucket. It knows no algorithm."""

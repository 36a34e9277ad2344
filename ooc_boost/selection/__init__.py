"""Choosing rows, features, a label and folds from the blocks of a store, without copying them."""

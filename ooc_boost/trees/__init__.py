"""Tree growth: one gain formula, one level-wise grower, and a split finder for each tree method."""

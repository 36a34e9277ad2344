"""The `exact` method: split search over every value of the sorted columns."""

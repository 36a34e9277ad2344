"""The `hist` method: split search on histograms of binned pages."""

"""Predicting the time of a run from measurements on this machine, and the settings that would shorten it."""

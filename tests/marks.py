"""Marks for single cases of a parametrized test."""

import pytest


def create_slow_param(*values):
    return pytest.param(*values, marks=pytest.mark.slow)

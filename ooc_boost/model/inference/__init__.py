"""Predicting margins and leaves from trees."""

"""Measurements. Each script prints what docs/ reports."""

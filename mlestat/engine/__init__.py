"""Sums over rows of a traced function, with exact derivatives."""

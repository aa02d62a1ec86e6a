"""Fitting the diabatic part of a surface."""

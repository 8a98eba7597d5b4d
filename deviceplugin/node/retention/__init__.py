"""Keeps the records of retention current while `serve` runs.

This package brings the news and stores the results. The rules are in `core/retention/`.
"""

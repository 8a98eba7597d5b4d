"""Every remedy that the product words is followed here, and has to end the trouble.

`table.py` says what a row is. Each `rows_*.py` has the rows for one subject. `wordings.py` finds
the remedies in the source, so that `test_remedies.py` fails if one of them has no row.
"""

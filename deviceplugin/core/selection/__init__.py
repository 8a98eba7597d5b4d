"""The resources that the operator has declared, and which devices each one selects.

`config/` parses the file into these values. Whether a selected device can be used is for `offers/`.
"""

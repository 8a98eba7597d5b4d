"""The resources that the operator has declared, and which devices each one selects.

Begin with `resources.py`. `selectors.py` matches one selector against one device, `exclusions.py`
keeps an `exclude` on its device when addresses change, and `overlaps.py` finds useless selectors.

`config/` parses the file into these values. Whether a selected device can be used is for `offers/`.
"""

"""Reading, writing and watching files on a node that may be sick.

The modules here know nothing of devices or pods. They give every call a deadline, and keep "it is
not there" apart from "it could not be read".
"""

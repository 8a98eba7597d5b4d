"""Small worlds that know the truth about each device, in which retention is searched exhaustively.

`plugin` drives the product's own decisions as `serve` and the commands do. `bays` and `parents`
are the worlds, with their events and their promises. `search` visits their states.
"""

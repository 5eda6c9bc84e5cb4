"""Tiled attention: `forward.py` and `backward.py`, on the pieces that the other files share."""

"""Collisions of two molecules, by quasi-classical or ring-polymer dynamics."""

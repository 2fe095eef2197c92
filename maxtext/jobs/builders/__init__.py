"""Turns flat keys into the small configs of the packages below. In these files, `c` is a Config."""

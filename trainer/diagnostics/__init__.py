"""Showing why: `explain`, profiles and `doctor`."""

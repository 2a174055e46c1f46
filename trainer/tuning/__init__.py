"""Choosing a plan by measuring, and checking that it gives the same answer."""

"""Choosing a plan by measuring, and explaining one."""

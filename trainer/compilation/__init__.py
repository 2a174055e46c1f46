"""A plan, and what it does to plain functions and to layers while they are traced."""

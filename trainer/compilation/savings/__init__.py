"""Ways to hold less memory that reach beyond one layer. docs/memory.md describes them."""

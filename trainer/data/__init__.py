"""Sources that turn files into examples."""

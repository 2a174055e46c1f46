"""Every use of a private part of another library, a module for each. tests/test_internals.py fails when one changes."""

"""Keeps a reference's runs from one job to the next. docs/speed.md says what the key covers."""

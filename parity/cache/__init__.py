"""Keeps a reference's runs from one job to the next. docs/service.md says what the key covers."""

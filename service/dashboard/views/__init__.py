"""Arranges reports and jobs for display. No request and no database."""

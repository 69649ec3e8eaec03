"""Brings running and judging together: two sides, one trial, and the rows that come of it."""

"""Stage 6: a report as text. Only this stage decides how a result is worded and laid out."""

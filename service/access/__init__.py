"""Who may do what: tokens, dashboard sessions, and the checks on each request."""

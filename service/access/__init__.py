"""Who may do what: API tokens, their scopes, and dashboard sessions."""

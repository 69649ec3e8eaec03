"""Forges (GitHub, GitLab and Gitea): their webhook deliveries in, and commit statuses out."""

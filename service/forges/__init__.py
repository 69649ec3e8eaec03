"""GitHub, GitLab and Gitea: deliveries in, commit statuses out."""

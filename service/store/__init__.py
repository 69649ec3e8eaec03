"""The database, which holds everything: jobs, reports, logs, uploads and tokens."""

"""Every way into the engine: HTTP, jobs, forge hooks, the dashboard and the command line."""

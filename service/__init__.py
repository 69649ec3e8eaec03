"""The service around the engine: HTTP API, job queue, webhooks, dashboard and command line."""

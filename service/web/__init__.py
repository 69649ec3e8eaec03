"""What the API and the dashboard share: who is calling, reading a request, and errors."""

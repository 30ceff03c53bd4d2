"""The HTTP server. `dialects`, `catalog` and `problems` know nothing of HTTP, and serve batch jobs too."""

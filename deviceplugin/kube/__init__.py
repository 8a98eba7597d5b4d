"""The API server. Imported only when needed, since it loads a Kubernetes client."""

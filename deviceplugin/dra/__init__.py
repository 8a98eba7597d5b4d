"""The DRA front end. Imported only when needed, since it loads a Kubernetes client."""

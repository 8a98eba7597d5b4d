"""The device plugin front end: one gRPC server for each resource."""

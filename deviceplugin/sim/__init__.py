"""A simulated host and a stand-in kubelet, for the demo, the tests and the benchmark."""

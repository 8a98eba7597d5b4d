"""Who holds a device, and when the next pod may start with it. Begin with `rule`."""

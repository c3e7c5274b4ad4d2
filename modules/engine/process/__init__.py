"""The worker process that the engine runs in, and the front process's client for it."""

"""text-generation-webui's protocol: its /v1/internal routes, and those of 2023."""

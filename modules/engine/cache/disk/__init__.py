"""`--prompt-cache`: pages and snapshots in files, so that a prompt is reused after a restart too."""

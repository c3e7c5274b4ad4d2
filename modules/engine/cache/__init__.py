"""What the engine keeps of sequences: KV pages, window pages, recurrent states, and their snapshots."""

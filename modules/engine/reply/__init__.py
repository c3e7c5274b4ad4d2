"""A reply's thought, text and calls: their form, how they are read, and how they are kept well formed."""

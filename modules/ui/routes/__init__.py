"""The private routes under /ui/, which the page's own scripts call."""

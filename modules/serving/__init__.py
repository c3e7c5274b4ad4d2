"""What the page and the API share: loading models, the catalog, jobs, and parsing a model's output."""

"""The models on this machine: in the model folders, and in other programs' stores. It imports no torch."""

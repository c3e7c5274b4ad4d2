"""What the commands need to talk with a person in a terminal."""

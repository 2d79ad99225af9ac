"""`check`: rehearses the user's own command, and records what it takes."""

"""What `explain` is made of: the known errors, and the search for them in a log."""

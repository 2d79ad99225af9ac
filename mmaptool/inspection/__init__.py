"""What `inspect` and `verify` are made of: passes over rows, and checks of plain files."""

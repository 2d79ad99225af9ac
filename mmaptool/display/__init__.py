"""The wording of results, written once. `cli` prints it on a terminal, and the templates make pages of it."""

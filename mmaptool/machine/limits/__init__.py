"""Each limit once: its room, what counts against it, its wording and its fixes."""

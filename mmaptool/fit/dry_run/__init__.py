"""`dry-run`: tries a plan out in real processes."""

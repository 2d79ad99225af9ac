"""Why a job died: `explain` reads its log, and `watch` follows it as it runs."""

"""A machine: its facts, its limits, the limits in a job's file, and its shared memory."""

"""What `watch` is made of: the job, its samples and history, and its cause of death."""

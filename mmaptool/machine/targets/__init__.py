"""The limits that a job's file sets: a Kubernetes manifest, a Compose file or an sbatch script."""

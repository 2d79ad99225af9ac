"""`plan`: what a described workload takes, by arithmetic alone."""

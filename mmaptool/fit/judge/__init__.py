"""The judge that `plan` and `check` share: from costs and a host to needs and findings. It reads and runs nothing."""

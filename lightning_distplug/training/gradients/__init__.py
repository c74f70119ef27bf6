"""Run `training_step` and weigh its gradients, so that all ranks end each step with one model."""

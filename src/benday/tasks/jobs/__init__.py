"""What users do with a task: prepare a job, evaluate, predict and generate."""

"""What `prectr plan` estimates of a job that has not run: its log, its sizes and its duration."""

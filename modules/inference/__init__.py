"""A finetuned model in plain torch, with whole tables."""

"""The self-supervised methods, with the corruption and the sampling that they share.

MAP's are `rfd` and `mfp`, which `joint` combines, and `mf4uip` and `scarf` are its baselines. They
corrupt ids with `corruption`, which draws from `sampling`. `cl4ctr` perturbs embeddings with
`augmentation`, and shapes them with `geometry`. `next_item` and `label_aware` learn from histories
and labels.
"""

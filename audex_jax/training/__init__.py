"""Fine-tuning, post-training, and the loop that they share with the bundled model's recipe.

`finetune` and `posttrain` each validate their arguments, have the `Trainer` prepare the rows as a
`corpus`, and hand it an `Objective`. The objective says what a step learns from and what its loss
is: `supervised` for known speech, `online` for rewarded rollouts, and `offline` for preference
pairs. The trainer owns the run's folder, and calls `fit`, which takes the optimiser's steps and
saves the checkpoints.
"""

"""The contrastive loss, and the loop that minimizes it."""

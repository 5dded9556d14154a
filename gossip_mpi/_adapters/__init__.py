"""What the adapters for Trainer, Accelerate and Lightning share. It imports none of them."""

"""The hub: a ring in shared memory for each producer, and subscriptions that merge them."""

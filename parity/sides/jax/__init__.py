"""A JAX function as a side. Only `parity.from_jax` imports this, so JAX stays optional."""

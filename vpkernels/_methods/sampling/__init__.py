"""MC dropout done well: one recorded pass, replayed on chunks of samples."""

"""What every operation shares: settings, plans, autograd and the registered operators."""

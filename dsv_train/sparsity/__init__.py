"""Which keys matter: predictors, profiler, budgets, schedule and dispatcher."""

"""Dense, window and DSV attention: joins sparsity, parallelism and the kernels."""

# PyTorch chooses its fastest back end: cuDNN on Hopper.
kind: dense

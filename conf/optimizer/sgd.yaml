# Stochastic gradient descent. It needs a higher train.lr than Adam: try 0.05.
_target_: torch.optim.SGD
momentum: 0.9
nesterov: true

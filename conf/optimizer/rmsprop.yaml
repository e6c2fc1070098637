# RMSprop.
_target_: torch.optim.RMSprop
alpha: 0.99
momentum: 0.0

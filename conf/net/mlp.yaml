# Dense layers of any depth, for tables. hidden=[] is a linear model.
_target_: bcdl.nets.mlp.MLP
hidden: [32]
init_std: null  # keeps torch's fan-in initialisation

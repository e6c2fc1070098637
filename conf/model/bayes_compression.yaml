# Bayesian Compression with the group normal-Jeffreys prior (Louizos et al. 2017).
_target_: bcdl.methods.bayes_compression.BayesCompressionLayer
max_variance: 1.0 # the cap on weight and bias variances after each step
group: auto # what shares a scale: inputs or outputs; auto chooses, and joins coupled units
first_layer: {} # options that differ on the layer that reads the pixels
per_layer: null # options by layer name or pattern, such as {fc2: {max_variance: 0.25}}
layers: null # names or patterns of the layers to convert; null is all

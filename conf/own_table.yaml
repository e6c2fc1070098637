# As own_data, and rare classes count for more.
defaults: [own_data, _self_]
train: {class_weights: auto}

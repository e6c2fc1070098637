# @package _global_
# A small CNN for MNIST whose integer C fits 3,000 bytes of flash and 1,000 of RAM. It is trained
# with augmentation, and tuned without, partly on its own dense outputs.
defaults:
  - override /model: bayes_compression
  - override /net: convnet
  - override /augment: affine
net: {reduce: 2, widths: [12, 24, 56]}
augment: {degrees: 8.0, scale: 0.08, shear: 0.1, shift: 0.05}
train: {epochs: 12, lr: 5.0e-3, variance_lr: 1.0e-2, kl_weight: 0.05, warmup_epochs: 3}
tune: {epochs: 40, batch_size: 256, lr: 0.035, rate_weight: 1.5, distill: 0.5, temperature: 2, augment: false}
max_flash: 3000
max_ram: 1000
max_macs: 29000

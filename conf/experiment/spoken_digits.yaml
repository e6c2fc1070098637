# @package _global_
# Keyword spotting in 6,000 bytes of flash and 2,000 of RAM, front end included. Needs data.path.
defaults:
  - override /model: bayes_compression
  - override /data: audio_folder
  - override /net: conv1d
  - override /augment: audio
net: {widths: [24, 32, 48], kernel: 5}
train: {epochs: 24, batch_size: 64, lr: 5.0e-3, variance_lr: 2.0e-2, kl_weight: 0.01, warmup_epochs: 6}
tune: {epochs: 16, batch_size: 64, rate_weight: 0.1}
max_flash: 6000
max_ram: 2000

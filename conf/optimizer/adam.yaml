# AdamW, fused. Its rates and decay are train.lr, train.weight_decay and their like.

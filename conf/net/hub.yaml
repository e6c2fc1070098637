# A pretrained model of transformers, for `bcdl compress`. It needs the hub extra.
_target_: bcdl.runs.commands.hub.net
name: null  # on the Hugging Face Hub, or a folder

# Show what a .bcdl file takes and gives, and its layers' shapes, bits and bytes.
#
# Examples:
#   bcdl inspect file=model.bcdl
defaults: [schema, _self_]

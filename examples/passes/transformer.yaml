targets:
  by_name: [transformer_blocks.0]
  by_type: [diffusers.models.attention.BasicTransformerBlock]
options:
  dynamic: false
passes:
  pre_grad: [my_passes.merge_linears]
  pre_forward: [my_passes.drop_division]

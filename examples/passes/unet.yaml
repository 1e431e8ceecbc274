options:
  fullgraph: true
  check_passes: true
passes:
  pre_grad:
    - name: my_passes.merge_linears
      args: {at_least: 3}
  pre_forward: [my_passes.drop_division]

# H200 SXM, eight to a node, each with a 400 Gb/s network port. docs/planning.md explains the keys.
tflops: {bfloat16: 989}
memory_gib: 140.4
memory_gb_per_s: 4800
gpus_per_node: 8
nvlink_domain: 8
nvlink_gb_per_s: 450
network_gb_per_s: 50

efficiency: {matrix: 0.5, attention: 0.35, sparse: 0.12, memory: 0.7, links: 0.37}
op_microseconds: 10
reserved_gib: 11
fragmentation: 0.07

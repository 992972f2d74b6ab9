# A100 SXM 40 GB, eight to a node, each with a 200 Gb/s port. docs/planning.md explains the keys.
tflops: {bfloat16: 312}
memory_gib: 40
memory_gb_per_s: 1555
gpus_per_node: 8
nvlink_domain: 8
nvlink_gb_per_s: 300
network_gb_per_s: 25

efficiency: {matrix: 0.5, attention: 0.35, sparse: 0.12, memory: 0.7, links: 0.37}
op_microseconds: 10
reserved_gib: 5
fragmentation: 0.07

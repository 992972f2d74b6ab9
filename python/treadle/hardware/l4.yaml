# L4, up to eight in a host, joined by PCIe 4. docs/planning.md explains the keys.
tflops: {bfloat16: 121}
memory_gib: 22.5
memory_gb_per_s: 300
gpus_per_node: 8
nvlink_domain: 8
nvlink_gb_per_s: 32
network_gb_per_s: 1.5

efficiency: {matrix: 0.5, attention: 0.35, sparse: 0.12, memory: 0.7, links: 0.37}
op_microseconds: 10
reserved_gib: 1.5
fragmentation: 0.07

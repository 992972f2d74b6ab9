# RTX 4090, up to four in a host, joined by PCIe 4. docs/planning.md explains the keys.
tflops: {bfloat16: 165}
memory_gib: 24
memory_gb_per_s: 1008
gpus_per_node: 4
nvlink_domain: 4
nvlink_gb_per_s: 32
network_gb_per_s: 0.3

efficiency: {matrix: 0.5, attention: 0.35, sparse: 0.12, memory: 0.7, links: 0.37}
op_microseconds: 10
reserved_gib: 1.5
fragmentation: 0.07

# RTX 5090, up to four in a host, joined by PCIe 5. docs/planning.md explains the keys.
tflops: {bfloat16: 209}
memory_gib: 31.8
memory_gb_per_s: 1792
gpus_per_node: 4
nvlink_domain: 4
nvlink_gb_per_s: 64
network_gb_per_s: 0.3

efficiency: {matrix: 0.5, attention: 0.35, sparse: 0.12, memory: 0.7, links: 0.37}
op_microseconds: 10
reserved_gib: 1.5
fragmentation: 0.07

strategy: multi_worker

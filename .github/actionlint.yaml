self-hosted-runner:
  labels: [b200]

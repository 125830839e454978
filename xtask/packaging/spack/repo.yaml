repo:
  namespace: memlane
  api: v2.0

# Lets a pod say `runtimeClassName: rungpu`. Each node needs `rungpuctl register`.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: rungpu
handler: rungpu

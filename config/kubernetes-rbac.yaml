# What the `kubernetes` step needs when it does not use a kubelet's credentials.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lameduck
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lameduck
rules:
  # `list` is only for `selector`, and `delete` only for `delete_node`.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch, list, delete]
  # `delete` is only for `delete_after` and teardowns.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, delete]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # The rest is only for `wait_for_volumes`.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: lameduck
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: lameduck
subjects:
  - kind: ServiceAccount
    name: lameduck
    namespace: kube-system

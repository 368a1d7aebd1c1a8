# Needs KEDA. Agents mostly wait for a model, so CPU says little about how many workers are wanted.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef: {name: worker}
  minReplicaCount: 1
  maxReplicaCount: 20
  triggers:
    - type: metrics-api
      metadata:
        # KEDA calls from its own namespace, so the address names ours.
        url: http://registry.evalfleet.svc:8750/metrics
        format: prometheus
        valueLocation: evalfleet_slots_wanted
        targetValue: "16"  # each worker's --concurrency
        authMode: bearer
      authenticationRef: {name: registry}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: registry
spec:
  secretTargetRef:
    - {parameter: token, name: evalfleet, key: read-key}

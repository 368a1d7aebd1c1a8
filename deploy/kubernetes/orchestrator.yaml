apiVersion: apps/v1
kind: Deployment
metadata:
  name: orchestrator
spec:
  replicas: 2
  selector:
    matchLabels: {app: orchestrator}
  template:
    metadata:
      labels: {app: orchestrator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: orchestrator
          image: evalfleet
          args: [evalfleet, orchestrator]
          envFrom:
            - configMapRef: {name: evalfleet}
          env:
            - name: EVALFLEET_API_KEY
              valueFrom: {secretKeyRef: {name: evalfleet, key: api-key}}
            - name: EVALFLEET_BROKER_URL
              valueFrom: {secretKeyRef: {name: evalfleet, key: broker-url}}
          # Holds back a rollout whose key or address is wrong. There is no liveness probe: the process exits
          # when it cannot go on, and must outlast an outage of the registry.
          readinessProbe:
            exec:
              command: [evalfleet, status]
            periodSeconds: 30
            timeoutSeconds: 20
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}

# autoscaling.yaml sets the number of replicas.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      # Longer than --grace-s, so that there is time to upload results and hand back the rest.
      terminationGracePeriodSeconds: 120
      containers:
        - name: worker
          image: evalfleet-agent
          args: [evalfleet, worker, --concurrency, "16", --grace-s, "100"]
          envFrom:
            - configMapRef: {name: evalfleet}
            # The agent's own settings, such as its model provider's key, and OTEL_EXPORTER_OTLP_*.
            - secretRef: {name: agent, optional: true}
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
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}

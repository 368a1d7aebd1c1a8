apiVersion: apps/v1
kind: Deployment
metadata:
  name: registry
spec:
  replicas: 2
  selector:
    matchLabels: {app: registry}
  template:
    metadata:
      labels: {app: registry}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: registry
          image: evalfleet
          args: [evalfleet, serve, --host, 0.0.0.0, --port, "8750"]
          envFrom:
            - configMapRef: {name: evalfleet}
          env:
            - name: EVALFLEET_API_KEY
              valueFrom: {secretKeyRef: {name: evalfleet, key: api-key}}
            - name: EVALFLEET_READ_KEY
              valueFrom: {secretKeyRef: {name: evalfleet, key: read-key}}
            - name: EVALFLEET_DATABASE_URL
              valueFrom: {secretKeyRef: {name: evalfleet, key: database-url}}
          ports:
            - {name: http, containerPort: 8750}
          # The port opens once migrations have run.
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          # Not /healthz, which fails while the database is away. A restart would not mend that.
          livenessProbe:
            tcpSocket: {port: http}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata:
  name: registry
spec:
  selector: {app: registry}
  ports:
    - {name: http, port: 8750}

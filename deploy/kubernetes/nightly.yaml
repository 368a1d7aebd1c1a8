apiVersion: batch/v1
kind: CronJob
metadata:
  name: nightly
spec:
  schedule: 0 1 * * *
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 10800
  jobTemplate:
    spec:
      backoffLimit: 6
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: submit
              image: evalfleet-agent
              workingDir: /project
              # A suite: every *_eval.py of the project, on each model. Name your own folder and sweep here.
              # The job only submits it, so the run does not depend on this pod.
              args: [evalfleet, run, ., --sweep, "model=large,small", --baseline, previous, --detach, --json]
              envFrom:
                - configMapRef: {name: evalfleet}
                - secretRef: {name: agent, optional: true}
              env:
                - name: EVALFLEET_API_KEY
                  valueFrom: {secretKeyRef: {name: evalfleet, key: api-key}}
                - name: EVALFLEET_BROKER_URL
                  valueFrom: {secretKeyRef: {name: evalfleet, key: broker-url}}
              resources:
                requests: {cpu: 250m, memory: 512Mi}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}

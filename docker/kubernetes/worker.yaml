# A Prefect worker for the pool `gpu`. It needs no GPU itself: it starts a Job from job-template.json for each flow run.
apiVersion: v1
kind: ServiceAccount
metadata: {name: quantmill-worker}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: quantmill-worker}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete, get, list, watch]}
  # The worker reports a pod that crashed or was evicted, with the end of its log.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: quantmill-worker}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: quantmill-worker}
subjects:
  - {kind: ServiceAccount, name: quantmill-worker}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: quantmill-worker}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: quantmill-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: quantmill-worker}
    spec:
      serviceAccountName: quantmill-worker
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: quantmill:cpu
          args:
            [prefect, worker, start, --type, kubernetes, --pool, gpu, --install-policy, never, --with-healthcheck,
             --base-job-template, /etc/quantmill/job-template.json]
          envFrom:
            - secretRef: {name: quantmill}
          env:
            # Otherwise it watches the whole cluster, which the Role does not allow.
            - name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # Otherwise it copies Prefect's login into each Job as plain text.
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_NAME, value: quantmill}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_KEY, value: PREFECT_API_AUTH_STRING}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_KEY_SECRET_NAME, value: quantmill}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_KEY_SECRET_KEY, value: PREFECT_API_KEY}
            - {name: DO_NOT_TRACK, value: "true"}
            - {name: PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY, value: "false"}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          startupProbe:
            httpGet: {path: /health, port: 8080}
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /health, port: 8080}
            periodSeconds: 30
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: job-template, mountPath: /etc/quantmill, readOnly: true}
            - {name: state, mountPath: /state}
      volumes:
        - {name: job-template, configMap: {name: quantmill-job-template}}
        - {name: state, emptyDir: {}}

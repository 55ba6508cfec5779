# Checked against the Kubernetes API schema with kubernetes-validate. It has not run on a cluster.
#
# Each pod is a Cloud instance of its own, with its own key and volume. For each pod, the Secret
# holds POD.key and POD.id, such as beeos-agent-0.key and beeos-agent-0.id.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: beeos-agent
spec:
  serviceName: beeos-agent
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: beeos-agent}
  template:
    metadata:
      labels: {app: beeos-agent}
    spec:
      terminationGracePeriodSeconds: 50
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: agent
          image: your-agent:1.0  # your image, with beeos and bot.py
          command:
            - sh
            - -c
            - exec harness-runner run bot.py:answer --instance-id "`cat /run/beeos/id`"
          env:
            - {name: AGENT_GATEWAY_URL, value: "https://gateway.example"}
            - {name: BEEOS_MESSAGE_URL, value: "https://message.example"}
            - {name: BEEOS_KEY_FILE, value: /run/beeos/key}
            - {name: BEEOS_STATE_DIR, value: /var/lib/beeos}
            - {name: BEEOS_DRAIN_TIMEOUT, value: "30"}
            - {name: BEEOS_HEALTH_HOST, value: 0.0.0.0}
            - {name: BEEOS_HEALTH_PORT, value: "8080"}
            - {name: BEEOS_LOG_FORMAT, value: json}
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: health, containerPort: 8080}
          # Liveness does not need a lease, so an outage of Cloud restarts no pod.
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            timeoutSeconds: 5
          volumeMounts:
            - {name: state, mountPath: /var/lib/beeos}
            - {name: instances, mountPath: /run/beeos/key, subPathExpr: $(POD).key, readOnly: true}
            - {name: instances, mountPath: /run/beeos/id, subPathExpr: $(POD).id, readOnly: true}
      volumes:
        - name: instances
          secret: {secretName: beeos-agent, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}

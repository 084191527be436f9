# Two proxies behind a Service. docs/deploying.md has the commands.
# Applications connect to mongodb://USER:PASSWORD@shardgate:27017/?loadBalanced=true
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardgate
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: shardgate }
  template:
    metadata:
      labels: { app: shardgate }
    spec:
      # This covers the preStop pause, drain_ms, and the 14 s that a proxy may take after it.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: shardgate }
      containers:
        - name: shardgate
          # Replace this with the name under which you have pushed the image.
          image: registry.example.com/shardgate:0.1.0
          args:
            - serve
            - --listen=0.0.0.0:27017
            - --http=0.0.0.0:9090
            - --log-format=json
            # Without a CPU limit, the default would be one thread for each of the node's cores.
            - --threads=2
            # The proxy's buffers may take three and a half times this much.
            - --max-buffered-mb=256
          env:
            - name: SHARDGATE_BACKEND
              valueFrom:
                secretKeyRef: { name: shardgate, key: backend }
          ports:
            - { name: mongodb, containerPort: 27017 }
            - { name: http, containerPort: 9090 }
          # The HTTP port answers only once the proxy has reached its replica sets.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          # The Service must stop sending new connections before the proxy stops listening.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: "1", memory: 1536Mi }
            limits: { memory: 1536Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: temporary, mountPath: /tmp }
      volumes:
        # This holds the file of max_read_ahead_mb.
        - name: temporary
          emptyDir: { sizeLimit: 3Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: shardgate
spec:
  selector: { app: shardgate }
  ports:
    - { name: mongodb, port: 27017, targetPort: mongodb }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: shardgate }

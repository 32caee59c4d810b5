# A training Job with shmfeed as its sidecar (Kubernetes 1.29 or later). The trainer starts once the server
# is ready, and the server is stopped once the trainer ends. Both images hold your code in /app.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      securityContext:
        # A server accepts only its own user.
        runAsUser: 1000
        runAsNonRoot: true
      initContainers:
        - name: feed
          image: your-feed-image
          restartPolicy: Always
          command: [shmfeed, serve, "pipelines.py:train", --name, train, --memory, 2GiB]
          env:
            # An emptyDir is writable by all, so shmfeed makes a private folder inside it.
            - {name: SHMFEED_RUNTIME_DIR, value: /run/shared/shmfeed}
          startupProbe:
            exec:
              command: [shmfeed, status, train, --interval, "0.05"]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 900
          resources:
            requests: {cpu: "8", memory: 3Gi}
            limits: {memory: 3Gi}
          volumeMounts:
            - {name: runtime, mountPath: /run/shared}
            - {name: data, mountPath: /data, readOnly: true}
      containers:
        - name: trainer
          image: your-trainer-image
          command: [torchrun, --standalone, --nproc-per-node=gpu, train.py]
          env:
            - {name: SHMFEED_RUNTIME_DIR, value: /run/shared/shmfeed}
          resources:
            limits: {nvidia.com/gpu: "8"}
          volumeMounts:
            - {name: runtime, mountPath: /run/shared}
      volumes:
        - name: runtime
          emptyDir: {}
        - name: data
          persistentVolumeClaim: {claimName: training-data}

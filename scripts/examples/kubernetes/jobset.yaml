# The Job of job.yaml as a JobSet, which makes the headless Service itself.
# This file is checked against JobSet's schema. It has not been run.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  network:
    publishNotReadyAddresses: true
  replicatedJobs:
    - name: node
      replicas: 1 # pods are numbered within their Job, so a second would repeat the numbers
      template:
        spec:
          completionMode: Indexed
          completions: 3
          parallelism: 3
          backoffLimitPerIndex: 3 # all pods fail together, so this counts failures of the job
          maxFailedIndexes: 0
          podFailurePolicy:
            rules:
              - action: Ignore # evicted or pre-empted
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
              - action: Ignore # a pod got TERM, and all have saved
                onExitCodes: {containerName: node, operator: In, values: [143]}
              - action: Count # a lost host, a stall, a deadline, a KILL
                onExitCodes: {containerName: node, operator: In, values: [122, 123, 124, 137]}
              - action: FailJob # the program's own code, bad usage, failed set-up
                onExitCodes: {containerName: node, operator: NotIn, values: [0]}
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 120 # more than the checkpoint timeout
              containers:
                - name: node
                  image: my-training:1
                  command:
                    - rankguard
                    - --each
                    - --nnodes=3
                    - --nproc-per-node=2
                    - --rdzv-endpoint=train-node-0-0.train:29400
                    - --max-restarts=2
                    - --stall-timeout=10m
                    - --checkpoint-timeout=100s
                    - python
                    - train.py
                  env:
                    - name: RANKGUARD_KEY
                      valueFrom:
                        secretKeyRef: {name: rankguard, key: key}
                  # resources: {limits: {nvidia.com/gpu: 2}}
                  volumeMounts:
                    - {name: checkpoints, mountPath: /checkpoints}
              volumes:
                - name: checkpoints
                  persistentVolumeClaim: {claimName: checkpoints}

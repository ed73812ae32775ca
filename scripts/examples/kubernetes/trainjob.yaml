# The Job of job.yaml for Kubeflow Trainer 2, which gives the sizes, each pod's number and pod 0's
# address in PET_* variables. This file is checked against Trainer's schema. It has not been run.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: rankguard
spec:
  mlPolicy:
    torch: {} # sets the PET_* variables
  template:
    spec:
      network:
        publishNotReadyAddresses: true
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              completionMode: Indexed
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
                      volumeMounts:
                        - {name: checkpoints, mountPath: /checkpoints}
                  volumes:
                    - name: checkpoints
                      persistentVolumeClaim: {claimName: checkpoints}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: {kind: TrainingRuntime, name: rankguard}
  trainer:
    image: my-training:1
    numNodes: 3
    numProcPerNode: 2
    command: [rankguard-torchrun, --max-restarts=2, train.py]
    env:
      - {name: RANKGUARD_STALL_TIMEOUT, value: 10m}
      - {name: RANKGUARD_CHECKPOINT_TIMEOUT, value: 100s}
      - name: RANKGUARD_KEY
        valueFrom:
          secretKeyRef: {name: rankguard, key: key}
    # resourcesPerNode: {limits: {nvidia.com/gpu: 2}}

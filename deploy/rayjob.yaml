# A run on Kubernetes with KubeRay 1.5.1 or newer, on nodes with NVIDIA driver 580 or newer. See docs/clusters.md.
# Set the image and the bucket, put the AWS_* keys, WANDB_API_KEY and HF_TOKEN in a secret, and apply it:
#   kubectl create secret generic raytrainer --from-env-file=.env
#   kubectl apply --filename deploy/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raytrainer
spec:
  entrypoint: >-
    python experiments/train.py modern-124m --run.device cuda --run.workers 1,8
    --data.path s3://YOUR_BUCKET/data --run.dir s3://YOUR_BUCKET/runs/first
  backoffLimit: 5 # each retry is the same command on a new cluster, and so resumes the run
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR_IMAGE
              envFrom: [secretRef: {name: raytrainer}] # the command passes them on to its workers
              env: [{name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"}]
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 120
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}
                lifecycle:
                  preStop: # an evicted pod gives notice, so that the run saves and moves
                    exec:
                      command:
                        - bash
                        - -c
                        - ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message evicted && sleep 100

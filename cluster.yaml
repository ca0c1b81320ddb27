# An autoscaling cluster on AWS: a CPU head, and up to eight spot GPU workers. See docs/clusters.md.
# Set the region and the instance profile, and run `pip install boto3` and `ray up cluster.yaml` in the checkout.
cluster_name: raytrainer
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: raytrainer
  head_image: rayproject/ray:2.61.0-py311-cpu
  worker_image: rayproject/ray:2.61.0-py311-gpu
  run_options: ["--ulimit nofile=65536:65536", "--env AWS_REGION=us-east-1"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it runs the command, and never a worker
    node_config:
      InstanceType: m6i.xlarge
      # The newest Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04), which EC2 looks up at each launch.
      # torch's CUDA 13 build needs driver 580 or newer, and Ray's default image is Ubuntu 18.04.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # This profile must read and write your bucket, and let the head launch workers (with ssm:GetParameters).
      IamInstanceProfile: &profile {Name: raytrainer}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1, "accelerator_type:A10G": 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk

file_mounts:
  ~/checkout: .
rsync_exclude: ["**/.git", "**/.git/**", "**/.env"]
rsync_filter: [.gitignore]

setup_commands:
  - pip install --constraint ~/checkout/constraints.txt ~/checkout
head_setup_commands:
  - pip install boto3

head_start_ray_commands:
  - ray stop
  - >-
    cd ~/checkout && RAY_JOB_STOP_WAIT_TIME_S=120
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
  - nohup bash ~/checkout/deploy/spot-notice.sh $RAY_HEAD_IP:6379 >/tmp/spot-notice.log 2>&1 &

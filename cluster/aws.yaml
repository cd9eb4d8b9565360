# A Ray cluster on EC2 with GPU workers that come and go: ray up cluster/aws.yaml
# Edit everything that says "your". The nodes have private addresses only, so run this inside the VPC.
# Credentials come from the instance profile and from /etc/gpan.env on the head, never from this file.
cluster_name: gpan
auth_mode: token
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: eu-west-1
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: your-account.dkr.ecr.eu-west-1.amazonaws.com/gpan:0.4.0
  container_name: gpan
  run_options: ["--user root", "--ulimit nofile=65536:65536"] # the launcher writes into the container's home
  head_run_options: ["--env-file /etc/gpan.env"]
  worker_run_options: ["--gpus all"] # the head has no GPU, and Docker would refuse this there

# Runs on each VM before its image is pulled. The instance profiles must be allowed to read the registry.
initialization_commands:
  - >-
    aws ecr get-login-password --region eu-west-1
    | docker login --username AWS --password-stdin your-account.dkr.ecr.eu-west-1.amazonaws.com

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: ami-your-image-with-docker-and-aws-cli
      SubnetIds: [subnet-your-private-subnet]
      SecurityGroupIds: [sg-your-group]
      IamInstanceProfile: {Name: your-head-profile}
      BlockDeviceMappings: &disk # an image's own 8 GB would not hold the CUDA libraries
        - DeviceName: /dev/sda1 # the root device of your image
          Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g6.xlarge
      ImageId: ami-your-image-with-docker-aws-cli-and-nvidia-container-toolkit
      SubnetIds: [subnet-your-private-subnet]
      SecurityGroupIds: [sg-your-group]
      IamInstanceProfile: {Name: your-worker-profile}
      BlockDeviceMappings: *disk

setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats

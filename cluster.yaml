# A Ray cluster on AWS with this package on every node. From the checkout's top folder: ray up cluster.yaml
# See docs/cluster.md.
cluster_name: raydata-stats
max_workers: 8
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # The aggregator lives here, since the head is never scaled down.
  head:
    resources: {CPU: 0}  # so that map workers go to the other nodes
    node_config: &machine
      InstanceType: m6i.xlarge
      # Ubuntu 24.04 in your region: docs/cluster.md has the command. Ray's default, 18.04, is too old.
      ImageId: ami-FILL-THIS-IN
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 100}
  cpu_worker:
    min_workers: 1
    max_workers: 8
    resources: {}
    node_config:
      <<: *machine
      InstanceType: c6i.2xlarge

# The package is installed from these parts of the checkout.
file_mounts:
  ~/raydata_stats/pyproject.toml: ./pyproject.toml
  ~/raydata_stats/README.md: ./README.md
  ~/raydata_stats/LICENSE: ./LICENSE
  ~/raydata_stats/setup.py: ./setup.py
  ~/raydata_stats/actors: ./actors
  ~/raydata_stats/raydata_stats: ./raydata_stats
rsync_exclude: ["**/__pycache__"]

# Add what your own functions import to the last command.
setup_commands:
  - python3 -c 'import ensurepip' || (sudo apt-get update && sudo apt-get install -y python3-venv)
  - python3 -m venv ~/env
  - grep -q env/bin/activate ~/.bashrc || echo 'source ~/env/bin/activate' >>~/.bashrc
  - rm -rf ~/raydata_stats/build
  - pip install 'ray[default]==2.61.0' ~/raydata_stats'[arrow]' s3fs
head_setup_commands:
  - pip install boto3 s3fs  # together, since each accepts only some versions of botocore
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    ray start --head --port=6379 --object-manager-port=8076 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076

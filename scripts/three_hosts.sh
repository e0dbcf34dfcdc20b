#!/usr/bin/env bash
# Usage, as root on Linux: scripts/three_hosts.sh [BIN]
#
# Starts a Ray head and two workers with `ray start`, submits examples/cluster_job.py with `ray job submit`,
# and reads its summary from another host. Each host has its own network, name, processes, home and Ray
# folder. Their bridge is in a private network namespace, so there is no route out and nothing is left behind.
#
# BIN is the folder that holds ray and raydata-stats; by default the checkout's .venv/bin.
set -euo pipefail
if [ $$ != 1 ]; then
  exec unshare --net --mount --pid --fork --kill-child --mount-proc "$0" "$@"
fi
checkout=$(cd "$(dirname "$0")/.." && pwd)
export PATH=${1:-$checkout/.venv/bin}:$PATH
home=$(mktemp -d)
trap 'rmdir "$home"' EXIT
export HOME=$home RAY_TMPDIR=$home RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
unset RAY_ADDRESS RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER

declare -A addresses=([head]=10.77.0.1 [worker1]=10.77.0.2 [worker2]=10.77.0.3) pids

on() {
  local host=$1
  shift
  nsenter --target "${pids[$host]}" --net --mount --uts --pid --wd "$@"
}

ip link add bridge0 up type bridge
for host in head worker1 worker2; do
  unshare --net --mount --uts --pid --fork --mount-proc sleep infinity &
  until pids[$host]=$(pgrep --parent $! --exact sleep); do sleep 0.1; done
  ip link add "$host" up master bridge0 type veth peer name eth0 netns "${pids[$host]}"
  on "$host" bash -e <<END
hostname $host
ip link set lo up
ip link set eth0 up
ip address add ${addresses[$host]}/24 dev eth0
mount -t tmpfs tmpfs $HOME
printf '127.0.0.1 localhost\n${addresses[$host]} $host\n' >~/hosts
mount --bind ~/hosts /etc/hosts
echo 'provider: {type: local}' >~/ray_bootstrap_config.yaml # or Ray asks the clouds where it runs
END
  echo "$host has the routes: $(on "$host" ip route)"
done

start() {
  on "$1" ray start --node-ip-address "${addresses[$1]}" --object-store-memory 200000000 "${@:2}" >/dev/null
}
start head --head --num-cpus 0
start worker1 --address "${addresses[head]}:6379" --num-cpus 2
start worker2 --address "${addresses[head]}:6379" --num-cpus 2

output=$(on head ray job submit --address http://127.0.0.1:8265 --working-dir "$checkout/examples" \
  -- python cluster_job.py --workers 4) || { echo "$output"; exit 1; }
echo "$output"
grep -q 'downloads on worker1' <<<"$output"
grep -q 'downloads on worker2' <<<"$output"

on worker2 raydata-stats summary downloads
on worker1 python -c "
import raydata_stats as rs
assert rs.StatsAggregator('downloads').snapshot().histograms['wait'].count == 80"
echo "The job ran on both workers, and its 80 batches were read back after it had exited."

#!/usr/bin/env bash
# On an AWS spot worker: tells Ray when the two-minute notice comes, so that a run saves and moves.
#   spot-notice.sh HEAD:PORT
set -u
head=${1:?give the HOST:PORT of the head}
metadata=http://169.254.169.254/latest

noticed() {
  local token
  token=$(wget -qO- --method=PUT --header='X-aws-ec2-metadata-token-ttl-seconds: 60' "$metadata/api/token")
  wget -qO- --header="X-aws-ec2-metadata-token: $token" "$metadata/meta-data/spot/instance-action"
}

until noticed; do sleep 5; done
ray drain-node --address "$head" --reason DRAIN_NODE_REASON_PREEMPTION --reason-message 'spot notice'

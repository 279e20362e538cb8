apiVersion: v2
name: streamguard
description: Masks secrets in the token streams of inference pods, with no change to them
version: 0.1.0
appVersion: 0.1.0
# AppArmor is set by a field of the pod, which came with this version.
kubeVersion: ">=1.30.0-0"

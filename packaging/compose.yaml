# Guards the containers of a Docker host by /etc/streamguard/policy.toml. See docs/containers.md.
services:
  streamguard:
    image: streamguard:0.1.0
    restart: always
    network_mode: host
    pid: host
    cap_drop: [ALL]
    cap_add: [NET_ADMIN, SYS_ADMIN, SYS_PTRACE]
    volumes:
      - /etc/streamguard:/etc/streamguard:ro
      - /var/lib/streamguard:/var/lib/streamguard
      - /sys/fs/bpf/streamguard:/run/streamguard/pins
      - /sys/fs/cgroup:/run/streamguard/cgroup:ro
      - /etc/systemd/system:/run/streamguard/units
    healthcheck:
      test: [CMD, streamguard, probe, live]

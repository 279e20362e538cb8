#!/bin/sh
# Sets up a one-node Kubernetes cluster in a machine with no network, as units that start at boot.
set -eu
mkdir -p /etc/cluster /etc/cni/net.d /etc/containerd
cd /etc/cluster

new_key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30"
openssl req -x509 $new_key -keyout ca.key -out ca.crt -subj /CN=authority
openssl req -x509 $new_key -keyout node.key -out node.crt -subj /CN=node -CA ca.crt -CAkey ca.key \
    -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,IP:10.200.0.1,IP:10.96.0.1
openssl ec -in node.key -pubout -out node.pub
openssl rand -hex 16 > token
echo "$(cat token),admin,1,system:masters" > tokens.csv

cat > kubeconfig <<END
apiVersion: v1
kind: Config
current-context: admin
clusters: [{name: local, cluster: {server: "https://127.0.0.1:6443", certificate-authority: ca.crt}}]
users: [{name: admin, user: {token: "$(cat token)"}}]
contexts: [{name: admin, context: {cluster: local, user: admin}}]
END
cat > kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
resolvConf: ""
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
syncFrequency: 10s
evictionHard: {memory.available: 10Mi}
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
tlsCertFile: /etc/cluster/node.crt
tlsPrivateKeyFile: /etc/cluster/node.key
END
# There is one address, so that the clients know where a new pod will be.
cat > /etc/cni/net.d/10-pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
   "ipam": {"type": "host-local", "dataDir": "/run/ipam", "subnet": "10.88.0.0/24",
            "rangeStart": "10.88.0.2", "rangeEnd": "10.88.0.2", "routes": [{"dst": "0.0.0.0/0"}]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}
END
cat > /etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "pause:$1"
cni.bin_dir = "/usr/lib/cni"
END
cat > network.sh <<END
ip link add node0 type bridge
ip address add 10.200.0.1/24 dev node0
ip link set node0 up
ip route add default dev node0
modprobe br_netfilter
echo 1 > /proc/sys/net/ipv4/ip_forward
END

unit() {
    name=$1 after=$2 service=$3
    shift 3
    printf '[Unit]\nWants=%s\nAfter=%s\nStartLimitIntervalSec=0\n[Service]\nWorkingDirectory=/etc/cluster\nTimeoutStopSec=1\n%s\nExecStart=%s\n[Install]\nWantedBy=multi-user.target\n' \
        "$after" "$after" "$service" "$*" > "/etc/systemd/system/cluster-$name.service"
}
always=Restart=always
client=--kubeconfig=/etc/cluster/kubeconfig
unit network basic.target Type=oneshot sh -e network.sh
unit etcd cluster-network.service $always etcd --data-dir /var/lib/cluster --unsafe-no-fsync --log-level error
unit api cluster-etcd.service $always kube-apiserver --etcd-servers=http://127.0.0.1:2379 \
    --tls-cert-file=node.crt --tls-private-key-file=node.key --advertise-address=10.200.0.1 \
    --service-cluster-ip-range=10.96.0.0/24 --token-auth-file=tokens.csv --authorization-mode=RBAC \
    --service-account-issuer=https://node --service-account-key-file=node.pub \
    --service-account-signing-key-file=node.key --enable-priority-and-fairness=false
# The others would only take the core from the API server while that starts.
echo 'until curl -sf -m 60 --cacert ca.crt -H "Authorization: Bearer $(cat token)" https://127.0.0.1:6443/readyz; do sleep 2; done' > ready.sh
unit ready cluster-api.service Type=oneshot sh ready.sh
unit kubelet cluster-ready.service $always kubelet $client --config=kubelet.yaml \
    --node-ip=10.200.0.1 --hostname-override=node --housekeeping-interval=60s
unit controllers cluster-ready.service $always kube-controller-manager $client --leader-elect=false \
    --secure-port=0 --root-ca-file=ca.crt \
    --controllers=daemonset,statefulset,endpointslice,serviceaccount,root-ca-cert-publisher
unit scheduler cluster-ready.service $always kube-scheduler $client --leader-elect=false --secure-port=0
unit proxy cluster-ready.service $always kube-proxy $client --hostname-override=node \
    --cluster-cidr=10.88.0.0/24 --conntrack-max-per-core=0

systemctl mask --now etcd
systemctl restart containerd
for image in pause vllm streamguard; do
    ctr --namespace k8s.io images import "/root/$image.tar"
done
systemctl enable --now --no-block /etc/systemd/system/cluster-*.service

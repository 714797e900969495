#!/bin/bash
# Runs a control plane with RBAC on 127.0.0.1:6443, and writes its administrator's kubeconfig to $KUBECONFIG.
set -euo pipefail
openssl genrsa -out accounts.key 2048
openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=kubernetes -addext subjectAltName=IP:127.0.0.1 \
    -keyout server.key -out server.crt
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" > tokens.csv
cat > "$KUBECONFIG" <<END
apiVersion: v1
kind: Config
current-context: test
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $PWD/server.crt}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: test, context: {cluster: test, user: admin}}]
END
etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 &
# With no default route it needs an address to advertise, and a loopback one needs the endpoint reconciler off.
kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 127.0.0.1 \
    --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 --authorization-mode RBAC \
    --tls-cert-file server.crt --tls-private-key-file server.key --token-auth-file tokens.csv \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
    --service-account-issuer https://kubernetes.default.svc &
until kubectl get --raw /readyz; do sleep 0.5; done
# Without the two node controllers, a Node that has no kubelet keeps the pods that are bound to it.
exec kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --service-account-private-key-file accounts.key --root-ca-file server.crt \
    --controllers '*,-node-lifecycle-controller,-taint-eviction-controller' --flex-volume-plugin-dir "$PWD/flex"

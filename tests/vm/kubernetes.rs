//! A server's pod in a one-node cluster, guarded by the Helm chart.

use std::fs;

use guard_tests::{MASK_CANARY, load};
use serde_json::{Value, json};

use crate::watch::{guarded, step};
use crate::{sh, until};

pub(super) const BOOTS: [fn(); 2] = [first_boot, second_boot];

/// These are the pod's address, the ClusterIP, the NodePort and the hostPort.
const ROUTES: &[&str] =
    &["10.88.0.2:8000", "10.96.0.80:80", "10.200.0.1:30080", "10.200.0.1:28000"];
const PODS: &str = "/api/v1/namespaces/default/pods";
const VERSION: &str = env!("CARGO_PKG_VERSION");

fn first_boot() {
    sh(&format!("sh /root/cluster.sh {VERSION}"));
    until("the node is ready", || {
        api("GET", "/api/v1/nodes/node").to_string().contains("KubeletReady")
    });
    // The controller that would lift this taint is left out, to save time.
    send("PATCH", "/api/v1/nodes/node", &json!({"spec": {"taints": null}}));
    println!("vm: Kubernetes {} is ready", api("GET", "/version")["gitVersion"]);
    helm("", "128Mi");
    until("the guard's pod is ready", || guards().iter().any(is_ready));

    guarded("start", ROUTES, |_| create_server());
    assert!(cli("status").contains("pod default/llm-0"), "{}", cli("status"));
    assert!(sh("tail /var/lib/streamguard/audit*.jsonl").contains(r#""pod":"default/llm-0""#));

    let old = guards()[0]["metadata"]["uid"].clone();
    let upgraded = load::during(ROUTES[1].parse().unwrap(), || {
        helm("", "129Mi");
        until("the old pod is gone", || guards().iter().all(|pod| pod["metadata"]["uid"] != old));
    });
    println!("vm: helm upgrade: {upgraded:?}");
    upgraded.assert_undisturbed();

    guarded("deletion and rescheduling", ROUTES, |_| replace_server());
    guarded("a killed daemon and server", ROUTES, |_| {
        sh("kill -9 $(pidof streamguard) $(pidof vllm); sleep 2");
    });
    guarded("the API server is away", ROUTES, |watch| {
        cut_off_guard("-I");
        watch.until_masked();
        replace_server();
        until("status tells of the new pod", || cli("status").contains("has not told of pod"));
        watch.assert_shut();
        cut_off_guard("-D");
    });
}

fn second_boot() {
    guarded("reboot", ROUTES, |_| ());
    assert!(sh("journalctl -b -u streamguard-shut").contains("stay shut"));
    let daemon = sh("pidof streamguard");
    helm("gate = false", "129Mi");
    until("the ConfigMap is reloaded", || !cli("status").contains("gate:"));
    assert_eq!(sh("pidof streamguard"), daemon);
    step("with the gate off, the API server is away", ROUTES, |watch| {
        cut_off_guard("-I");
        replace_server();
        watch.until_leaked();
    });
}

/// Installs or upgrades the chart. Another amount of memory brings a rolling update.
fn helm(first_line: &str, memory: &str) {
    let table =
        "[[protect]]\nport = 8000\npods = { namespace = 'default', labels = { app = 'llm' } }";
    let values = json!({
        "policy": format!("{first_line}\n{MASK_CANARY}{table}"),
        "resources": {"requests": {"memory": memory}},
    });
    fs::write("/root/values.json", values.to_string()).unwrap();
    sh("HOME=/root helm upgrade --install guard /root/chart -f /root/values.json \
        --kubeconfig /etc/cluster/kubeconfig --disable-openapi-validation");
}

/// The server is ready only if the kubelet's probe gets through the guard.
fn create_server() {
    let labels = json!({"app": "llm"});
    let container = json!({
        "name": "server",
        "image": format!("vllm:{VERSION}"),
        "ports": [{"containerPort": 8000, "hostPort": 28000}],
        "readinessProbe": {"httpGet": {"path": "/quick", "port": 8000}, "timeoutSeconds": 30},
    });
    let template = json!({
        "metadata": {"labels": labels},
        "spec": {"terminationGracePeriodSeconds": 1, "containers": [container]},
    });
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    let named = |spec| json!({"metadata": {"name": "llm"}, "spec": spec});
    send("POST", "/apis/apps/v1/namespaces/default/statefulsets", &named(spec));
    let ports = json!([{"port": 80, "targetPort": 8000, "nodePort": 30080}]);
    let spec =
        json!({"type": "NodePort", "clusterIP": "10.96.0.80", "selector": labels, "ports": ports});
    send("POST", "/api/v1/namespaces/default/services", &named(spec));
}

/// Deletes the server's pod, and returns once the next one's process runs.
fn replace_server() {
    let old = sh("pidof vllm");
    api("DELETE", &format!("{PODS}/llm-0"));
    until("a new server runs", || !["", &old].contains(&sh("pidof vllm || true").as_str()));
}

/// Inserts or deletes a rule. Only the guard reaches the API server by its service's address.
fn cut_off_guard(action: &str) {
    sh(&format!("iptables -t raw {action} OUTPUT -d 10.96.0.1 -j DROP; ss --kill dst 10.96.0.1"));
}

fn guards() -> Vec<Value> {
    let list = api("GET", &format!("{PODS}?labelSelector=app.kubernetes.io/name=streamguard"));
    list["items"].as_array().cloned().unwrap_or_default()
}

fn is_ready(pod: &Value) -> bool {
    pod["status"]["containerStatuses"][0]["ready"] == true
}

fn cli(words: &str) -> String {
    sh(&format!("/var/lib/streamguard/boot/streamguard {words} 2>&1 || true"))
}

fn send(method: &str, path: &str, body: &Value) {
    fs::write("/root/body.json", body.to_string()).unwrap();
    let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
    let options = format!("{method} -H 'Content-Type: application/{kind}' -d @/root/body.json");
    let reply = api(&options, path);
    assert!(reply["metadata"]["uid"].is_string(), "{reply}");
}

fn api(method: &str, path: &str) -> Value {
    let reply = sh(&format!(
        "cd /etc/cluster; curl -s -m 120 --cacert ca.crt -H \"Authorization: Bearer $(cat token)\" \
         -X {method} 'https://127.0.0.1:6443{path}' || true"
    ));
    serde_json::from_str(&reply).unwrap_or_default()
}
